import pytest

from chipnode.utils.errors import ChipnodeError
from chipnode_export.dataset_loader import load_test_datasets
from chipnode_export.simulation import video


def test_load_test_datasets_treats_other_box_labels_as_unknown_unless_case_differs(tmp_path):
    boxes = video.write_clips(tmp_path, [0], 3)
    known, unknown = load_test_datasets([boxes], [], "thermal", ["airplane", "drone"])
    assert ({*known.labels}, {*unknown.labels}) == ({"airplane", "drone"}, {"helicopter"})
    with pytest.raises(ChipnodeError, match=r"'drone'.*'Drone'"):
        load_test_datasets([boxes], [], "thermal", ["airplane", "Drone"])


def test_load_test_datasets_gives_each_object_of_each_clip_one_track(tmp_path):
    dataset, _ = load_test_datasets([video.write_clips(tmp_path, [0, 1], 3)], [], "thermal", ["airplane", "drone"])
    objects = {*zip(dataset.groups, dataset.labels, strict=True)}
    assert len(objects) == 4
    assert len({*zip(dataset.groups, dataset.labels, dataset.tracks, strict=True)}) == len({*dataset.tracks}) == 4
