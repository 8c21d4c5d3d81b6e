"""Execute the Dockerfile in a minimal Debian root, then run the compose files' services from the result.

check-image.sh starts this script. It interprets these files, so it runs what a container engine would. It supports
only the instructions that they use, and fails on any other.
"""

import ctypes
import json
import re
import shutil
import ssl
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import imagezmq
import numpy as np
import yaml

from chipnode import ChipnodeError, Publisher, Subscriber
from chipnode.recognition.bundle import Bundle
from chipnode_export.dataset import ChipDataset
from chipnode_export.simulation import radar
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recipe import load_recipe

DEPLOY_DIRECTORY = Path(__file__).resolve().parent
WORK_DIRECTORY = DEPLOY_DIRECTORY.parent / "build/image"
PORTS = {"CHIPS_PORT": "6555", "DECISIONS_PORT": "6556", "TRACKS_PORT": "6557"}
CLIENT_KEYS = WORK_DIRECTORY / "volumes/console-keys"
STORED_BUNDLE = DEPLOY_DIRECTORY.parent / "tests/stored/bundle-v1.chipnode"
CAMERA_ENDPOINT = "tcp://127.0.0.1:6558"
CHIP_COUNT = 20
SITE_SETTINGS = f"""\
[serve]
bundles = ["model.chipnode"]
[detect.gate]
sources = ["{CAMERA_ENDPOINT}"]
[alerts]
[console]
http = "0.0.0.0:8080"
host-name = "localhost"
"""
CLONE_NEWNET = 0x40000000


@dataclass
class Image:
    """A root file system, and the Dockerfile's settings for running a command in it."""

    root: Path
    env: dict[str, str] = field(default_factory=lambda: {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"})
    user: str = "0:0"
    entrypoint: list[str] = field(default_factory=list)
    healthcheck: list[str] = field(default_factory=list)

    def build_command(self, *arguments: str, **env: str) -> list[str]:
        """Return the argument list that runs `arguments` in this image, with `env` added to its environment."""
        assignments = [f"{name}={value}" for name, value in (self.env | env).items()]
        return ["chroot", f"--userspec={self.user}", str(self.root), "env", "-i", *assignments, *arguments]


def run_command(*arguments: str | Path) -> str:
    """Run a command and return its standard output. Raise `CalledProcessError` if it fails."""
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def build_image(base: Path) -> Image:
    """Execute the Dockerfile with the root file system `base` as the base image, and return the last stage."""
    stages: dict[str, Path] = {}
    text = re.sub(r"(?m)^#.*", "", (DEPLOY_DIRECTORY / "Dockerfile").read_text()).replace("\\\n", "")
    for line in filter(None, text.splitlines()):
        print(" ".join(line.split())[:110], flush=True)
        operands = line.partition(" ")[2]
        match line.split():
            case ["FROM", parent, *alias]:
                image = Image(stages.setdefault("".join(alias[1:]), WORK_DIRECTORY / f"stage-{len(stages)}"))
                run_command("cp", "--archive", stages.get(parent, base), image.root)
            case ["RUN", *_]:
                run_step(image, operands)
            case ["COPY", ".", target]:
                copy_context(image.root / target[1:])
            case ["COPY", stage, source, target]:
                run_command("cp", "-aT", stages[stage.removeprefix("--from=")] / source[1:], image.root / target[1:])
            case ["ENV", *pairs]:
                image.env |= dict(pair.split("=") for pair in pairs)
            case ["USER", user]:
                image.user = user
            case ["ENTRYPOINT", *_]:
                image.entrypoint = json.loads(operands)
            case ["HEALTHCHECK", *_]:
                image.healthcheck = json.loads(operands.partition(" CMD ")[2])
            case ["EXPOSE" | "CMD", *_]:
                pass
            case _:
                sys.exit(f"unsupported Dockerfile instruction {line!r}; add it to build_image")
    return image


def run_step(image: Image, script: str) -> None:
    """Run the RUN instruction `script` in `image`, with the host's name resolution and CA certificates."""
    shutil.copy(ssl.get_default_verify_paths().cafile, ca_file := image.root / "tmp/trusted.pem")
    for name in ("hosts", "resolv.conf"):
        shutil.copy(f"/etc/{name}", image.root / "etc")
    run_command(*image.build_command("sh", "-c", script, DEBIAN_FRONTEND="noninteractive", PIP_CERT="/tmp/trusted.pem"))
    ca_file.unlink()


def copy_context(target: Path) -> None:
    """Copy the files that .dockerignore includes to the new directory `target`."""
    target.mkdir()
    for name in re.findall(r"(?m)^!(.*)", (DEPLOY_DIRECTORY.parent / ".dockerignore").read_text()):
        run_command("cp", "--recursive", DEPLOY_DIRECTORY.parent / name, target)


def read_services(file_name: str, variables: dict[str, str]) -> dict[str, Any]:
    """Return a compose file's services, with `${NAME:-default}`, `${NAME:?error}` and `${NAME:+text}` expanded."""

    def expand_variable(match: re.Match[str]) -> str:
        name, operator, text = match.groups()
        return text * (name in variables) if operator == "+" else variables.get(name, text)

    text = (DEPLOY_DIRECTORY / file_name).read_text()
    return yaml.safe_load(re.sub(r"\$\{(\w+):([-?+])(.*?)\}", expand_variable, text))["services"]


def start_service(name: str, image: Image, services: dict[str, Any]) -> subprocess.Popen[bytes]:
    """Start the service `name` on a read-only mount of `image`, with its volumes, and return its process.

    Wait for a one-shot service to exit, and for a service with a health check to become healthy.
    """
    service = services[name]
    root = WORK_DIRECTORY / name
    root.mkdir()
    run_command("mount", "--bind", image.root, root)
    for volume in service["volumes"]:
        mount_volume(volume, root)
    # A container engine always mounts /dev/shm, which `multiprocessing` needs for its semaphores.
    for directory in ["/dev/shm", *service.get("tmpfs", [])]:
        run_command("mount", "--types", "tmpfs", "tmpfs", root / directory[1:])
    for directory in ("proc", "sys"):
        run_command("mount", "--rbind", f"/{directory}", root / directory)
    run_command("mount", "--options", "remount,bind,ro", root)
    container = Image(root, image.env | service.get("environment", {}), image.user)
    arguments = service["command"].split() if isinstance(service["command"], str) else service["command"]
    command = container.build_command(*service.get("entrypoint", image.entrypoint), *arguments)
    process = subprocess.Popen(["setpriv", "--no-new-privs", *command])
    healthcheck = service.get("healthcheck", {})
    if service["restart"] == "no":
        assert process.wait() == 0, f"{name} failed"
    elif not healthcheck.get("disable"):
        probe = container.build_command(*healthcheck.get("test", ["CMD", *image.healthcheck])[1:])
        wait_until(f"{name} is healthy", lambda: subprocess.run(probe, capture_output=True).returncode == 0)
    return process


def mount_volume(volume: str | dict[str, Any], root: Path) -> None:
    """Bind-mount the compose `volume` under `root`. A new named volume is initialized from its mount point."""
    if isinstance(volume, str):
        name, target, *mode = volume.split(":")
        if not (source := WORK_DIRECTORY / "volumes" / name).exists():
            run_command("cp", "--archive", root / target[1:], source)
    else:
        source = DEPLOY_DIRECTORY / volume["source"]
        target = volume["target"]
        mode = ["ro"] * volume["read_only"]
        (root / target[1:]).mkdir(exist_ok=True)
    run_command("mount", "--bind", "--options", "".join(mode) or "rw", source, root / target[1:])


def wait_until(description: str, condition: Callable[[], object]) -> None:
    """Poll `condition` for up to 120 s, and print `description` once it is true."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {description}"
        time.sleep(0.5)
    print(f"ok: {description}", flush=True)


def isolate_network(image: Image) -> None:
    """Enter a new network namespace with only loopback, to which the service names resolve."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    run_command("ip", "link", "set", "lo", "up")
    (hosts := image.root / "etc/hosts").write_text("127.0.0.1 localhost node console detect\n")
    run_command("mount", "--bind", hosts, "/etc/hosts")


def check_curve_streaming() -> None:
    """Check that a client with keys receives decisions, and that a subscriber without keys is rejected."""
    chip_endpoint, decision_endpoint, _ = (f"tcp://127.0.0.1:{port}" for port in PORTS.values())
    with (
        Subscriber(decision_endpoint, keys=CLIENT_KEYS) as subscriber,
        Publisher(chip_endpoint, keys=CLIENT_KEYS) as publisher,
    ):
        subscriber.wait_for_nodes()
        publisher.send(radar.simulate_chips(radar.KNOWN_CLASSES[0], CHIP_COUNT, seed=1), budget_ms=60_000)
        decisions = [subscriber.receive(60) for _ in range(CHIP_COUNT)]
    assert all(getattr(decision, "level", 0) for decision in decisions), decisions
    print(f"ok: {CHIP_COUNT} chips are classified over CURVE")
    try:
        with Subscriber(decision_endpoint) as unauthorized_subscriber:
            unauthorized_subscriber.wait_for_nodes(3)
    except ChipnodeError:
        print("ok: a subscriber without keys receives nothing")
    else:
        sys.exit("A subscriber without keys was accepted.")


def probe_console_preview(camera: imagezmq.ImageSender, sensor: str) -> bool:
    """Send a frame through `camera`, and return `True` if the console has a frame from `sensor`."""
    camera.send_image("mast", np.eye(240, dtype=np.uint8))
    try:
        with urlopen("http://127.0.0.1:8080/state") as reply:
            return [tile["sensor"] for tile in json.load(reply)["cameras"] if tile["picture"]] == [sensor]
    except OSError:
        return False


def check_console_preview(sensor: str) -> None:
    """Check that the frames of an imagezmq camera named `mast` reach the console, under the name `sensor`."""
    with imagezmq.ImageSender(CAMERA_ENDPOINT) as camera:
        camera.zmq_socket.rcvtimeo = 60_000
        # Otherwise, closing blocks forever on a frame that a failed service never receives.
        camera.zmq_socket.linger = 0
        wait_until("the console shows the camera's frames", lambda: probe_console_preview(camera, sensor))


def check_site(image: Image, bundle: Path) -> None:
    """Check that compose.site.yaml runs a site that serves `bundle`, reloads it and stops."""
    (site_directory := WORK_DIRECTORY / "site-directory").mkdir()
    shutil.copyfile(bundle, site_directory / "model.chipnode")
    (site_directory / "site.toml").write_text(SITE_SETTINGS)
    site = start_service("site", image, read_services("compose.site.yaml", {"SITE_DIRECTORY": str(site_directory)}))
    check_console_preview("gate/mast")
    state_directory = WORK_DIRECTORY / "volumes/events/chipnode"
    wait_until("the site has written to its state volume", lambda: any(state_directory.glob("*")))
    reload_service("site", image, site)
    site.terminate()
    assert site.wait(50) == 0, "the site did not stop cleanly"
    print("ok: the site reloads its bundle, and stops on SIGTERM")


def reload_service(name: str, image: Image, process: subprocess.Popen[bytes]) -> None:
    """Run `chipnode reload` for `process` in the root of the service `name`."""
    container = Image(WORK_DIRECTORY / name, image.env, image.user)
    run_command(*container.build_command("chipnode", "reload", str(process.pid)))


def query_chip_count() -> float:
    """Return the total chip count in Prometheus, or 0 if Prometheus is unreachable."""
    try:
        with urlopen("http://127.0.0.1:9090/api/v1/query?query=sum(chipnode_chips_total)") as reply:
            return sum(float(row["value"][1]) for row in json.load(reply)["data"]["result"])
    except OSError:
        return 0


def main(base: str, bundle: str | None = None) -> None:
    """Run all checks on the root file system `base`. Without `bundle`, train one on simulated chips."""
    run_command("rm", "-rf", "--one-file-system", WORK_DIRECTORY)
    (WORK_DIRECTORY / "volumes").mkdir(parents=True)
    (model := WORK_DIRECTORY / "bundles/model.chipnode").parent.mkdir()
    if bundle:
        shutil.copyfile(bundle, model)
    else:
        chips = [chip for label in radar.KNOWN_CLASSES for chip in radar.simulate_chips(label, 80)]
        train_bundle(
            ChipDataset(chips, [label for label in radar.KNOWN_CLASSES for _ in range(80)]), load_recipe("sar")
        ).save(model)

    image = build_image(Path(base))
    assert run_command(*image.build_command("id", "-u")).strip() != "0", "the image runs as root"
    # The size of the base image is unknown here, because `base` replaces it.
    size = run_command("du", "--summarize", "--si", image.root / "opt/chipnode").split()[0]
    print(f"ok: the image does not run as root; it adds {size}B to the base image")

    (settings := WORK_DIRECTORY / "settings").mkdir()
    shutil.copy(DEPLOY_DIRECTORY / "alerts.toml", settings)
    (settings / "detect-gate.toml").write_text(f'sources = ["{CAMERA_ENDPOINT}"]')
    variables = PORTS | {"BUNDLES": str(model.parent), "SETTINGS": str(settings), "CAMERA": "gate"}
    services = read_services("compose.yaml", variables)
    isolate_network(image)
    _, node, console = (start_service(name, image, services) for name in ("keys", "node", "console"))
    check_curve_streaming()
    config = DEPLOY_DIRECTORY / "prometheus/prometheus.yml"
    storage = WORK_DIRECTORY / "volumes/metrics"
    options = [f"--config.file={config}", f"--storage.tsdb.path={storage}", "--log.level=error"]
    subprocess.Popen(["prometheus", *options, "--web.listen-address=127.0.0.1:9090"])
    wait_until("Prometheus has counted the chips", lambda: query_chip_count() == CHIP_COUNT)

    auxiliary_processes = [start_service(name, image, services) for name in ("fuse", "alerts", "detect")]
    with Subscriber(
        f"tcp://127.0.0.1:{PORTS['TRACKS_PORT']}", topics=["status/"], keys=CLIENT_KEYS
    ) as fusion_subscriber:
        wait_until(
            "fuse receives the node's status", lambda: (status := fusion_subscriber.receive(1)) and status.models
        )
    wait_until("alerts has written to its state directory", lambda: any((WORK_DIRECTORY / "volumes/events").iterdir()))
    check_console_preview("mast")

    shutil.copyfile(STORED_BUNDLE, model.with_suffix(".new")).replace(model)
    reload_service("node", image, node)
    with Subscriber(
        f"tcp://127.0.0.1:{PORTS['DECISIONS_PORT']}", topics=["status/"], keys=CLIENT_KEYS
    ) as status_subscriber:
        assert status_subscriber.receive(60).models == [Bundle.load(STORED_BUNDLE).id]
    print("ok: a bundle that is moved over the old one is reloaded")

    assert all(process.poll() is None for process in auxiliary_processes), "a service has exited"
    for process in (*auxiliary_processes, console, node):
        process.terminate()
    assert node.wait(30) == 0, "the node did not stop cleanly"
    assert subprocess.run(image.build_command(*image.healthcheck), capture_output=True).returncode != 0
    print("ok: the node stops on SIGTERM, and its health check then fails")

    # The site binds the same ports as these processes.
    for process in (*auxiliary_processes, console):
        process.wait(30)
    check_site(image, model)


if __name__ == "__main__":
    main(*sys.argv[1:])
