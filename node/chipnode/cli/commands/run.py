"""The `chipnode run` command."""

import logging
import multiprocessing
import os
import signal
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from chipnode.deployment.site.directories import lock_runtime_directory
from chipnode.deployment.site.plan import SitePlan
from chipnode.deployment.site.supervisor import Supervisor
from chipnode.utils.child_process import exit_with_parent
from chipnode.utils.reload_requests import handle_reload_requests
from chipnode.utils.signals import handle_stop_signals


def run(site: Path, /) -> None:
    """Run a node, its cameras, `alerts` and the console from one file, and restart any that dies.

    It runs until SIGINT or SIGTERM. SIGHUP reloads every bundle. If every source is a file, it exits once their
    events are delivered, with status 1 if anything was not read or not delivered.

    Args:
        site: A TOML file with the tables [serve] and [detect.NAME], and optionally [alerts] and [console]. Each
            takes the --config keys of its command.
    """
    with lock_runtime_directory(site) as runtime_directory:
        # Validation loads every bundle and library. A temporary process returns that memory afterwards.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _initialize_worker, (os.getpid(),)) as pool:
            plan = pool.submit(_load_plan, site, runtime_directory).result()
        supervisor = Supervisor(plan, runtime_directory)

        def request_stop() -> None:
            supervisor.stop_request_count += 1

        handle_stop_signals(request_stop)
        handle_reload_requests(supervisor)
        supervisor.run()


def _initialize_worker(parent_pid: int) -> None:
    exit_with_parent(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # KeyboardInterrupt would print the worker's traceback.


def _load_plan(site_path: Path, runtime_directory: Path) -> SitePlan:
    from chipnode.cli.site.planning import plan_site

    # The commands log the same warnings when they start. This process exits without deleting temporary files.
    logging.disable()
    tempfile.tempdir = str(runtime_directory)
    return plan_site(site_path, runtime_directory)
