"""The C feed and consumer of the docs, against a real node."""

import shutil
import subprocess

from chipnode import Recognizer
from tests.harness import PROJECT_ROOT, TIMEOUT_S, require_tool


def compile_example(name, output_directory):
    compiler = require_tool(shutil.which("cc"), "a C compiler")
    headers = b"#include <zmq.h>\n#include <msgpack.h>\n"
    has_headers = subprocess.run([compiler, "-E", "-"], input=headers, capture_output=True).returncode == 0
    require_tool(has_headers, "libzmq3-dev or libmsgpack-dev")
    source = PROJECT_ROOT / "docs" / "examples" / f"{name}.c"
    program = output_directory / name
    subprocess.run([compiler, "-Wall", "-Werror", source, "-o", program, "-lzmq", "-lmsgpackc"], check=True)
    return program


def test_c_feed_and_consumer_exchange_messages_with_node(start_command, hpsmcf_bundle, radar_chips, tmp_path):
    feed_program = compile_example("feed", tmp_path)
    consumer_program = compile_example("consumer", tmp_path)
    node = start_command("serve", hpsmcf_bundle, "--budget-ms", 60_000)
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([consumer_program, node.publish], **pipe_options) as consumer_process:
        try:
            assert consumer_process.stderr.readline() == "connected\n"
            command = [feed_program, node.listen, "96", "96"]
            subprocess.run(command, input=radar_chips.tobytes(), check=True, timeout=TIMEOUT_S)
            output_rows = [consumer_process.stdout.readline().replace('"', "").split() for _ in radar_chips]
        finally:
            consumer_process.kill()
    assert output_rows == [
        ["c-feed", str(seq), decision.outcome, decision.label or "nil"]
        for seq, decision in enumerate(Recognizer.load(hpsmcf_bundle).classify(radar_chips))
    ]
    node.stop()
    assert "invalid 0, lost 0" in node.log[-1]
