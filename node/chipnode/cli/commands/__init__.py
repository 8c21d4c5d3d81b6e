"""The entry point. Command NAME is the function NAME in the module NAME, which is imported only when it runs."""

import signal
import sys

from chipnode.utils.reload_requests import accept_reload_requests

COMMANDS = {
    "Training": {
        "demo": "Train, start a node, and stream chips to it.",
        "simulate": "Write simulated video and annotations to try the other commands on.",
        "train": "Train a bundle on labelled chips.",
        "evaluate": "Evaluate a bundle on labelled chips.",
        "calibrate": "Change a bundle's error limits without retraining.",
        "compare": "Compare a new bundle with an old one.",
    },
    "Bundles": {
        "classify": "Classify chip files.",
        "inspect": "Show a bundle's contents and metrics.",
        "bench": "Measure throughput and latency, and recommend a budget.",
    },
    "Streaming": {
        "run": "Run a node, its cameras, alerts and the console from one file.",
        "serve": "Run a node.",
        "reload": "Reload the bundles of a running process.",
        "detect": "Detect and track objects in videos, cameras and scenes.",
        "send": "Send chip files to a node.",
        "watch": "Print a node's decisions as they arrive.",
        "alerts": "Raise one alert per object, by MQTT or a webhook.",
        "fuse": "Fuse the observations of several nodes into tracks.",
        "console": "Serve a live dashboard for one or more nodes.",
        "keygen": "Generate CURVE keys.",
    },
    "Recordings": {
        "record": "Record a feed or a node.",
        "replay": "Send a recording to a node, or classify it offline.",
        "extract": "Write recorded chips as files, for labelling.",
        "review": "Label the objects in a recording, on a local page.",
    },
    "Deploying": {"kit": "Build an archive that installs a node offline."},
}
"""Each command's summary, by `--help` group."""


def main() -> None:
    """Run the `chipnode` command line."""
    # SIGINT terminates the process until the command is imported: KeyboardInterrupt would print an import traceback.
    sigint_handler = signal.getsignal(signal.SIGINT)
    if sigint_handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.argv[1:2] in (["serve"], ["detect"], ["run"]):
        # This precedes the slow imports, because the default action of SIGHUP terminates the process.
        accept_reload_requests()
    from chipnode.cli.app import run_app

    run_app(COMMANDS, on_imported=lambda: signal.signal(signal.SIGINT, sigint_handler))
