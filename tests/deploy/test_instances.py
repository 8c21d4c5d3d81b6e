"""Two nodes share one feed by `--sensor`; `chipnode fuse` and the console join their results."""

import json

from chipnode import Publisher, Recognizer
from chipnode.protocol.chips import build_chip_message
from tests.browser import fetch
from tests.harness import EPHEMERAL_ENDPOINT, RawConsumer, wait_until

OBSERVATION_COUNT = 4


def test_sharded_nodes_share_feed_and_fuse_tracks(start_command, context, sar_bundle, radar_chips):
    decisions = Recognizer.load(sar_bundle).classify(radar_chips[:20])
    label = next(decision.label for decision in decisions if decision.label)
    observations = radar_chips[:20][[decision.label == label for decision in decisions]][:OBSERVATION_COUNT]

    with Publisher(f"@{EPHEMERAL_ENDPOINT}", wait_s=60) as publisher:
        common_arguments = sar_bundle, "--connect", publisher.address, "--budget-ms", 60_000
        east = start_command("serve", *common_arguments, "--name", "east", "--sensor", "east-*")
        west = start_command("serve", *common_arguments, "--name", "west", "--sensor", "west")
        connect_arguments = "--connect", east.publish, "--connect", west.publish
        track_endpoint = start_command(
            "fuse", *connect_arguments, "--name", "fuse", "--publish", EPHEMERAL_ENDPOINT
        ).wait_for_log(r"on (\S+)\n")[1]
        url = start_command("console", *connect_arguments, "--connect", track_endpoint, "--http", "0").wait_for_log(
            r"http://\S+"
        )[0]

        def fetch_console_state():
            with fetch(f"{url}state") as reply:
                return json.load(reply)

        consumers = [RawConsumer(context, node.publish) for node in (east, west)]
        track_consumer = RawConsumer(context, track_endpoint, topics=("track/",))
        track_consumer.wait_for_status(lambda status: not status["problems"])
        wait_until(lambda: [node["state"] for node in fetch_console_state()["nodes"]] == ["live"] * 3)
        for sensor, chips in {
            "east-1": observations[:2],
            "west": observations[2:3],
            "east-2": observations[3:],
        }.items():
            publisher.forward(build_chip_message(chips, sensor, 0, track="convoy"))

    assert sorted(decision["sensor"] for decision in consumers[0].receive_messages(3)) == ["east-1", "east-1", "east-2"]
    assert [decision["sensor"] for decision in consumers[1].receive_messages(1)] == ["west"]
    while (track := track_consumer.receive_messages(1, "track/")[0])["looks"] < OBSERVATION_COUNT:
        pass
    assert (track["label"], sorted(track["sensors"])) == (label, ["east-1", "east-2", "west"])

    def get_received_counts():
        return {node["name"]: node["counts"]["received"] for node in fetch_console_state()["nodes"]}

    wait_until(
        lambda: get_received_counts() == {"east": 3, "west": 1, "fuse": OBSERVATION_COUNT},
        "the console to count each chip once",
    )
    wait_until(
        lambda: any(track["looks"] == OBSERVATION_COUNT for track in fetch_console_state()["tracks"]["rows"]),
        "the fused track",
    )
