from benchmarks.bundles import load_recognizer
from chipnode import Recognizer
from chipnode.files.datasets import list_labelled, read_chips
from tests.harness import RawConsumer, RawFeed


def test_node_decisions_match_in_process_decisions(data, start_command, context, tmp_path):
    load_recognizer("ten", "sar").bundle.save(bundle := tmp_path / "model")
    chips = read_chips(list_labelled(data / "lists/ten-test.csv"))
    node = start_command("serve", bundle, "--budget-ms", 60_000)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    for seq, chip in enumerate(chips):
        feed.send(chip, seq)
    served = {
        decision["seq"]: (decision["outcome"], decision["best"], decision["level"])
        for decision in consumer.receive_messages(len(chips))
    }
    expected = Recognizer.load(bundle).classify(chips)
    assert served == {seq: (decision.outcome, decision.best, decision.level) for seq, decision in enumerate(expected)}
