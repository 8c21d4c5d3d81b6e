"""Tests of `chipnode classify` on inputs that are not chips."""

import json

import cv2
import numpy as np

from chipnode_export.simulation.video import write_video
from tests.harness import PROJECT_ROOT, run_cli
from tests.images import encode_tiff


def test_classify_suggests_detect_for_scenes_and_video(radar_chips, tmp_path):
    cv2.imwrite(str(tmp_path / "chip.png"), radar_chips[0])
    cv2.imwrite(str(tmp_path / "scene.png"), np.tile(radar_chips[0], (4, 4)))
    cv2.imwrite(str(tmp_path / "huge.png"), np.zeros((2, 9000), np.uint8))
    (tmp_path / "bands.tif").write_bytes(
        encode_tiff(radar_chips[:3], photometric="minisblack", planarconfig="separate")
    )
    write_video(tmp_path / "clip.mkv", radar_chips[:2])
    files = [tmp_path / name for name in ("clip.mkv", "huge.png", "bands.tif", "scene.png", "chip.png")]

    result = run_cli("classify", PROJECT_ROOT / "tests/stored/recipes-v1/sar.chipnode", *files, "--json", check=False)

    video, oversized, multiband, scene, chip = map(json.loads, result.stdout.splitlines())
    assert (video["reason"], oversized["reason"]) == ("unsupported", "too_large")
    assert all("chipnode detect" in decision["detail"] for decision in (video, oversized))
    assert multiband["outcome"] == "invalid"
    assert "3 bands" in multiband["detail"]
    assert scene["level"] and chip["level"]
    warning, _ = result.stderr.splitlines()
    assert "scene.png" in warning
    assert "chipnode detect" in warning
