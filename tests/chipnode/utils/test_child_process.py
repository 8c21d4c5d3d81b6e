import sys

import pytest

from chipnode import ChipnodeError
from tests.harness import PROJECT_ROOT, CliProcess, NodeProcess

BUNDLE = PROJECT_ROOT / "tests/stored/bundle-v1.chipnode"


def test_child_node_reports_endpoints_that_contain_log_separators(tmp_path):
    inputs = [f"ipc://{tmp_path}/a, b", f"ipc://{tmp_path}/c; decisions on d"]
    with NodeProcess(BUNDLE, "--listen", inputs[0], "--listen", inputs[1]) as node:
        assert node.inputs == inputs
        assert node.publish.removeprefix("tcp://127.0.0.1:").isdigit()


def test_wait_for_event_raises_error_of_exited_child():
    with CliProcess("raise SystemExit('chipnode: error: no bundle')", program=[sys.executable, "-c"]) as child:
        for _ in range(2):
            with pytest.raises(ChipnodeError, match=r"^no bundle$"):
                child.wait_for_event("serving")
