"""The sweep of a node's options, on a stream of radar chips."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.client import pack_stream
from benchmarks.sweep.bundles import get_chip_bundle
from benchmarks.sweep.measurement import SCALES, ProcessMeter, iter_rows
from benchmarks.sweep.simulated_chips import resize_chip, simulate_dataset
from benchmarks.utils import LONG_BUDGET_ARGS, start_node
from chipnode.transport.curve import generate_keys, read_key
from chipnode_export.simulation import radar

CHIP_COUNT = 512


def measure_node(client, messages):
    """Return the node's `Usage` for `messages`, with at most 512 chips or 64 MiB in flight."""
    _, payload, count = messages[0]
    meter = ProcessMeter(client.node)
    _, decisions = client.measure_throughput(messages, min(512, (1 << 26) * count // len(payload)))
    assert all(decision["level"] for decision in decisions)
    return meter.read_usage()._replace(startup_s=None)


def iter_feature_rows(workspace):
    keys = generate_keys(Path(tempfile.mkdtemp(dir=workspace.directory)))
    public_key, secret_key = read_key(keys, "client.key_secret")
    curve_options = {
        "curve_publickey": public_key,
        "curve_secretkey": secret_key,
        "curve_serverkey": read_key(keys, "remote.key")[0],
    }
    chips = np.array([resize_chip(chip, 96, radar) for chip in simulate_dataset(radar, CHIP_COUNT, seed=1)[0]])
    streams = [np.concatenate([chips] * scale) for scale in SCALES]

    def measure_feature(title, *arguments, options=None, **packing):
        with start_node(get_chip_bundle(workspace, "sar"), *LONG_BUDGET_ARGS, *arguments, **options or {}) as client:
            usages = [
                {f"{count} a message": measure_node(client, pack_stream(stream, count, **packing)) for count in (1, 32)}
                for stream in streams
            ]
        return iter_rows(title, "chips", [*map(len, streams)], usages)

    yield from measure_feature("Defaults")
    yield from measure_feature("200 sensors", sensor_count=200)
    yield from measure_feature("Tracks", tracks=True)
    yield from measure_feature("CURVE", "--keys", keys, options=curve_options)
    yield from measure_feature("`--record`", "--record", tempfile.mkdtemp(dir=workspace.directory))
    yield from measure_feature("`--threads 2`, main process", "--threads", 2)
