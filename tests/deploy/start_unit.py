"""A fake `systemctl restart` and `systemctl enable --now`: it fails unless the unit's command sends READY=1."""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

host_root = Path(os.environ["HOST_ROOT"])
name, instance = re.fullmatch(r"([^@]*@?)(.*)\.service", sys.argv[-1]).groups()
exec_start = re.search(r"(?m)^ExecStart=(.*)", (host_root / f"etc/systemd/system/{name}.service").read_text())[1]
arguments = [
    f"{host_root}{argument}" if argument[0] == "/" else argument
    for argument in shlex.split(exec_start.replace("%i", instance))
]

with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
    notify_socket.bind("")
    notify_socket.settimeout(0.05)
    os.environ["NOTIFY_SOCKET"] = f"@{notify_socket.getsockname()[1:].decode()}"
    service = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
    is_ready = False
    while not is_ready and service.poll() is None:
        with suppress(TimeoutError):
            is_ready = notify_socket.recv(256) == b"READY=1"
    service.kill()
serving_match = re.search(r"serving .*?\)", service.communicate()[1])
with (host_root / "systemctl.log").open("a") as log:
    print("failed" if not is_ready else serving_match[0] if serving_match else "ready", file=log)
sys.exit(not is_ready)
