"""The `chipnode demo` command: an end-to-end run from training to a node's decisions."""

import itertools
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import zmq

from chipnode.cli.commands.simulate import simulate
from chipnode.cli.formatting import escape_control_characters, format_message
from chipnode.files.video import read_frames
from chipnode.imaging.arrays import ImageArray
from chipnode.protocol.messages import DecisionMessage
from chipnode.recognition.bundle import Modality
from chipnode.transport.publisher import Publisher
from chipnode.transport.subscriber import Subscriber
from chipnode.utils.child_process import ChildProcess
from chipnode.utils.errors import ChipnodeError
from chipnode_export.dataset import ChipDataset
from chipnode_export.simulation import video
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.demo_data import simulate_demo_datasets, split_demo_dataset
from chipnode_export.training.recipe import load_recipe

_STREAMED_CHIP_COUNT = 60
_CHIPS_PER_S = 15
"""A send rate low enough for the output to be read as it is printed."""
_OBSERVATIONS_PER_TRACK = 3
_DETECTOR_EFFORT = 0.5
_DECISION_TIMEOUT_S = 10


def demo(*, modality: Modality = "sar", data: Path | None = None, frames: bool = False, console: bool = False) -> None:
    """Train, start a node, and stream chips to it, with one class held out of training.

    Args:
        modality: Radar or thermal. It selects the recipe and the simulator.
        data: Labelled chips to use instead of simulated ones: class directories or a CSV list.
        frames: Use simulated thermal video instead: detect, track, classify, and raise an alert for each object.
        console: Also serve the live console, and keep streaming until interrupted.
    """
    if frames and data:
        raise ChipnodeError(
            f"--frames does not use --data {data}; for real video, run `chipnode train` and `chipnode detect`"
        )
    # Raise KeyboardInterrupt on SIGTERM, so that the `ExitStack` stops the site.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if frames:
            _run_video_demo(stack, directory, console)
        else:
            _run_chip_demo(stack, directory, modality, data, console)


def _run_video_demo(stack: ExitStack, directory: Path, console: bool) -> None:
    """Run the demo on simulated video, through the same commands that a user would run."""
    bundle = directory / "demo.chipnode"
    simulate(directory)
    print("Training `thermal` on the boxes in train/.", flush=True)
    training_options = "--recipe", "thermal", "--detector-effort", _DETECTOR_EFFORT, "--out", bundle
    _run_command("train", directory / "train" / "boxes.csv", *training_options, stdout=subprocess.DEVNULL)
    print("`chipnode run` plays sky.avi, and prints the alerts:\n", flush=True)
    site_path = directory / "site.toml"
    common_tables = f'[alerts]\nstate = "alerts"\n[serve]\nbundles = ["{bundle.name}"]\n'
    if console:
        camera_endpoint = f"ipc://{directory}/camera"
        # A long budget keeps a loaded host from missing deadlines, which this demo is not about.
        tables = f'{common_tables}budget_ms = 1000\n[detect.sky]\nsources = ["{camera_endpoint}"]'
        _start_site(stack, site_path, tables, console)
        with suppress(KeyboardInterrupt):
            _loop_as_camera([image for _, image in read_frames(directory / "sky.avi")], camera_endpoint)
        return
    annotated_video = Path(tempfile.mkdtemp()) / "demo.mp4"
    site_path.write_text(f'{common_tables}[detect.sky]\nsources = ["sky.avi"]\ndraw = "{annotated_video}"')
    _run_command("run", site_path)
    print(f"\nThe clip, with boxes, tracks and labels, is in {annotated_video}.")


def _loop_as_camera(images: Sequence[ImageArray], endpoint: str) -> None:
    """Send `images` to `endpoint` as an imagezmq camera does, repeating them until interrupted."""
    with zmq.Context() as context, context.socket(zmq.REQ) as sender:
        sender.linger = 0
        sender.connect(endpoint)
        for image in itertools.cycle(images):
            sender.send_json({"msg": "camera", "dtype": image.dtype.name, "shape": image.shape}, zmq.SNDMORE)
            sender.send(image.tobytes())
            sender.recv()
            time.sleep(1 / video.FPS)


def _run_chip_demo(stack: ExitStack, directory: Path, modality: Modality, data: Path | None, console: bool) -> None:
    training_dataset, test_dataset = (
        split_demo_dataset(data) if data else simulate_demo_datasets(modality, _STREAMED_CHIP_COUNT)
    )
    known_classes = sorted(set(training_dataset.labels))
    print(
        f"Training `{modality}` on {len(training_dataset)} {'' if data else 'simulated '}chips "
        f"of {_join_labels(known_classes)}."
    )
    if unknown_classes := sorted({*test_dataset.labels} - {*known_classes}):
        print(f"Held out of training, and expected to be rejected: {_join_labels(unknown_classes)}.", flush=True)
    train_bundle(training_dataset, load_recipe(modality)).save(bundle := directory / "demo.chipnode")

    listen = f"ipc://{directory}/chips"
    publish = f"ipc://{directory}/decisions"
    print(f"`chipnode run` starts a node that receives chips on {listen} and publishes decisions on {publish}.\n")
    tables = f'[serve]\nbundles = ["{bundle.name}"]\nname = "demo"\nlisten = "{listen}"\npublish = "{publish}"'
    _start_site(stack, directory / "site.toml", tables, console)
    publisher = stack.enter_context(Publisher(listen, "radar" if modality == "sar" else "camera"))
    subscriber = stack.enter_context(Subscriber(publish)).wait_for_nodes()
    results: list[tuple[str, DecisionMessage]] = []
    with suppress(KeyboardInterrupt):
        for true_label, decision in _stream_chips(test_dataset, publisher, subscriber, repeat_forever=console):
            results.append((true_label, decision))
            if len(results) <= _STREAMED_CHIP_COUNT:
                print(f"{escape_control_characters(true_label):>12} -> {format_message(decision)}", flush=True)
    _print_summary(results, known_classes)


def _start_site(stack: ExitStack, site_path: Path, tables: str, console: bool) -> None:
    """Write `tables` to `site_path`, with a `[console]` if `console` is set, and run that site until `stack` exits."""
    site_path.write_text(f"{tables}\n[console]\nhttp = 0" if console else tables)
    port = stack.enter_context(ChildProcess("run", site_path)).wait_for_event("serving")["console_http"]
    if console:
        print(f"The console is at http://127.0.0.1:{port}/ until you press Ctrl-C.\n", flush=True)


def _run_command(*arguments: object, **options: Any) -> None:
    with ChildProcess(*arguments, **options) as child:
        if child.wait():
            raise ChipnodeError(f"`chipnode {arguments[0]}` failed: {''.join(child.log[-1:])}")


def _stream_chips(
    dataset: ChipDataset, publisher: Publisher, subscriber: Subscriber, repeat_forever: bool
) -> Iterator[tuple[str, DecisionMessage]]:
    """Send chips from `dataset` as short tracks, cycling through its classes. Yield `(true_label, decision)`."""
    rng = np.random.default_rng(0)
    shuffled_indices = rng.permutation(len(dataset)).tolist()
    class_cycles = [
        itertools.cycle([index for index in shuffled_indices if dataset.labels[index] == label])
        for label in dict.fromkeys(dataset.labels[index] for index in shuffled_indices)
    ]
    for sent_count in itertools.count() if repeat_forever else range(min(_STREAMED_CHIP_COUNT, len(dataset))):
        index = next(class_cycles[sent_count // _OBSERVATIONS_PER_TRACK % len(class_cycles)])
        publisher.send(dataset.chips[index], track=f"object-{sent_count // _OBSERVATIONS_PER_TRACK + 1}")
        decision = subscriber.receive(_DECISION_TIMEOUT_S)
        if not isinstance(decision, DecisionMessage):
            raise ChipnodeError(f"no decision within {_DECISION_TIMEOUT_S} s; run `chipnode serve` to see its log")
        yield dataset.labels[index], decision
        time.sleep(1 / _CHIPS_PER_S)


def _print_summary(results: list[tuple[str, DecisionMessage]], known_classes: list[str]) -> None:
    counts = Counter(
        (
            true_label in known_classes,
            "correct" if decision.label == true_label else "wrong" if decision.label else "rejected",
        )
        for true_label, decision in results
    )
    latency_ms = np.median([decision.latency_ms for _, decision in results] or [0])
    print(f"\nSummary: {len(results)} chips, one decision each, with a median latency of {latency_ms:.1f} ms.")
    print(
        f"  Known classes: {counts[True, 'correct']} correct, {counts[True, 'wrong']} wrong, "
        f"{counts[True, 'rejected']} rejected."
    )
    if counts[False, "rejected"] or counts[False, "wrong"]:
        print(f"  Unknown class: {counts[False, 'rejected']} rejected, {counts[False, 'wrong']} wrongly accepted.")


def _join_labels(labels: Sequence[str]) -> str:
    return ", ".join(map(escape_control_characters, labels))
