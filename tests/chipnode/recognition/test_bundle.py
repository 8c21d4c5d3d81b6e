import json
import os
import zipfile

import pytest

from chipnode import ChipnodeError, Recognizer
from chipnode.recognition.bundle import Bundle, compute_checksum


def copy_modified_bundle(source_path, target_path, mutate):
    """Copy a valid bundle to `target_path`, applying `mutate(manifest, members)` to its contents."""
    with zipfile.ZipFile(source_path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    mutate(manifest, members)
    with zipfile.ZipFile(target_path, "w") as archive:
        for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    return target_path


def replace_graph_with_text(manifest, members):
    members["level-1.onnx"] = b"plain words"
    manifest["levels"][0]["sha256"] = compute_checksum(b"plain words")


@pytest.mark.parametrize(
    ("mutate", "expected_pattern"),
    [
        (lambda manifest, _: manifest.update(version=4, levels="reshaped"), "version 4"),
        (lambda manifest, _: manifest.update(format="something else"), "chipnode train"),
        (lambda _, members: members.update({"level-2.onnx": b"x"}), "level-2.onnx"),
        (lambda _, members: members.pop("level-3.onnx"), "level-3.onnx"),
        (lambda manifest, _: manifest["policy"]["exits"].pop(), r"policy\.exits"),
        (lambda manifest, _: manifest["policy"].update(mu=7), r"policy\.mu"),
        (lambda manifest, _: manifest["views"]["middle"].update(kind="sketch"), "sketch"),
        (lambda manifest, _: manifest["views"]["middle"].update(size=32), "onnxruntime.*32"),
        (lambda manifest, _: manifest["classes"].append("extra"), r"tracks\.thresholds"),
        (lambda manifest, _: manifest.update(classes=[*manifest["classes"], "extra"], tracks=None), "6 masses"),
        (replace_graph_with_text, "onnxruntime.*protobuf"),
    ],
)
def test_recognizer_load_rejects_invalid_bundle(hpsmcf_bundle, tmp_path, mutate, expected_pattern):
    with pytest.raises(ChipnodeError, match=rf"bad\.chipnode.*{expected_pattern}"):
        Recognizer.load(copy_modified_bundle(hpsmcf_bundle, tmp_path / "bad.chipnode", mutate))


def test_bundle_load_rejects_other_files(hpsmcf_bundle, tmp_path):
    (tmp_path / "half").write_bytes(hpsmcf_bundle.read_bytes()[:5000])
    (tmp_path / "empty").touch()
    with zipfile.ZipFile(tmp_path / "photos", "w") as archive:
        archive.writestr("holiday.txt", "sun")
    expected_patterns = {"half": "zip", "empty": "chipnode train", "photos": "chipnode train", "absent": "No such file"}
    for name, expected_pattern in expected_patterns.items():
        with pytest.raises(ChipnodeError, match=f"{name}.*{expected_pattern}"):
            Bundle.load(tmp_path / name)


def test_bundle_save_is_reproducible(hpsmcf_bundle, tmp_path):
    Bundle.load(hpsmcf_bundle).save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == hpsmcf_bundle.read_bytes()


def test_bundle_save_failure_keeps_old_file_only(hpsmcf_bundle, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (target_path := tmp_path / "model").write_bytes(b"the old bundle")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(ChipnodeError, match="No space left"):
        Bundle.load(hpsmcf_bundle).save(target_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"the old bundle"]


def test_bundle_attachment_is_saved_verified_and_hashed(hpsmcf_bundle, tmp_path):
    original = Bundle.load(hpsmcf_bundle)
    original.with_attachment("notes", b"first").replace_manifest_fields(training={}).save(tmp_path / "with")
    loaded = Bundle.load(tmp_path / "with")
    assert loaded.attachments["notes"] == b"first"
    assert loaded.id != loaded.with_attachment("notes", b"second").id
    with pytest.raises(ChipnodeError, match="notes"):
        Bundle.load(
            copy_modified_bundle(tmp_path / "with", tmp_path / "bad", lambda _, members: members.update(notes=b"other"))
        )


@pytest.mark.parametrize(("fields", "version"), [({"scale": "linear"}, 1), ({"scale": "db"}, 2), ({"bands": 2}, 2)])
def test_manifest_uses_oldest_sufficient_version(hpsmcf_bundle, tmp_path, fields, version):
    Bundle.load(hpsmcf_bundle).replace_manifest_fields(tracks=None, **fields).save(tmp_path / "new")
    with zipfile.ZipFile(tmp_path / "new") as archive:
        assert json.loads(archive.read("manifest.json"))["version"] == version
