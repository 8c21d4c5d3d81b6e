"""The bundle: a zip file with a manifest and one ONNX graph per level.

docs/reference/bundle.md specifies the format.
"""

import hashlib
import io
import logging
import lzma
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, force_setattr, replace

from chipnode.files.formats.bands import BandNumbers, format_band_options, validate_band_numbers
from chipnode.recognition.cascade import ExitPolicy
from chipnode.recognition.track_policy import TrackPolicy
from chipnode.recognition.views import AnyView
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
"""The newest supported bundle format. A bundle is written in the oldest version that can represent it."""
MAX_BUNDLE_BYTES = 1 << 30
"""The maximum uncompressed size of a bundle."""

Modality = Literal["sar", "thermal"]
Scale = Literal["linear", "power", "db"]

_FORMAT_NAME = "chipnode-bundle"
_MANIFEST_FILENAME = "manifest.json"
_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, msgspec.MsgspecError),
    *(EOFError, KeyError, OSError, OverflowError, RuntimeError, ValueError),
)
"""The exception types that reading a corrupt zip file or manifest can raise."""


class ManifestLevel(Struct, frozen=True):
    """A level's manifest entry: its ONNX graph and the name of its input view."""

    name: str
    view: str
    graph: str
    """The ONNX file's name in the zip."""
    sha256: str


class ManifestHeader(Struct, frozen=True, kw_only=True):
    """The manifest fields that are common to all format versions."""

    format: str = ""
    version: int = 0


class Manifest(ManifestHeader, frozen=True, kw_only=True, omit_defaults=True):
    """The contents of a bundle's `manifest.json`.

    The bundle id hashes the encoded manifest. Encoding omits fields with constant default values, so adding a field
    does not change existing ids. Fields with a `default_factory` are always encoded.
    """

    format: str = msgspec.field(default_factory=lambda: _FORMAT_NAME)
    version: int = msgspec.field(default_factory=lambda: 1)
    modality: Modality
    classes: Annotated[tuple[str, ...], Meta(min_length=2)]
    views: dict[str, AnyView]
    levels: Annotated[tuple[ManifestLevel, ...], Meta(min_length=1)]
    policy: ExitPolicy
    training: dict[str, Any] = msgspec.field(default_factory=lambda: {})  # noqa: PIE807
    """The training settings and cross-validation metrics. Inference does not use them."""
    scale: Scale = "linear"
    """The unit of the pixel values: amplitude, power or decibels."""
    bands: Literal[1, 2] = 1
    """The number of polarisations in a chip."""
    source_bands: Annotated[tuple[Annotated[int, Meta(ge=1)], ...], Meta(max_length=4)] = ()
    """The `--band` values of training, which commands read from files by default. If it is empty, all are read."""
    background: str | None = None
    """A class that is trained only as a negative, and is never output as a label."""
    chip_side_range: tuple[int, int] | None = None
    """The minimum and maximum of a chip's longer side, in pixels. No level runs on a chip outside this range."""
    attachments: dict[str, str] = {}
    """The SHA-256 of each zip member other than the manifest and the levels' graphs, by member name."""
    tracks: TrackPolicy | None = None
    """`None` in a bundle from release 0.2 or earlier, whose tracks are labelled by a vote of their chips."""

    def __post_init__(self) -> None:
        # An older reader would ignore these fields, and misclassify chips or exceed the error limits.
        needs_version_2 = self.scale != "linear" or self.bands != 1 or self.background
        needs_version_3 = self.policy.class_thresholds or self.tracks
        force_setattr(self, "version", 3 if needs_version_3 else 2 if needs_version_2 else 1)
        if (threshold_count := len(self.policy.class_thresholds)) not in (0, len(self.classes)):
            raise ValueError(f"`policy.class_thresholds` has {threshold_count} entries for {len(self.classes)} classes")
        if self.tracks:
            self.tracks.check_class_count(len(self.classes))
        if len(set(self.classes)) < len(self.classes):
            raise ValueError(f"`classes` has duplicates: {list(self.classes)}")
        if self.background and self.background not in self.classes:
            raise ValueError(f"`background` {self.background!r} is not in `classes`")
        if len(self.policy.exits) != len(self.levels):
            raise ValueError(f"`policy.exits` has {len(self.policy.exits)} entries for {len(self.levels)} levels")
        for level in self.levels:
            if level.view not in self.views:
                raise ValueError(f"the view {level.view!r} of level {level.name!r} is not in `views`")

    def resolve_bands(self, requested_bands: Sequence[int]) -> BandNumbers:
        """Return the bands to read from files: `requested_bands` if there are any, or else those of training.

        A request for other bands than those of training is logged as a warning.

        Raises:
            ChipnodeError: `requested_bands` is invalid.
        """
        bands = validate_band_numbers(requested_bands) or self.source_bands
        if self.source_bands not in ((), bands):
            log.warning(
                "the bundle was trained with %s, but %s is read; make sure that these are the same polarisations",
                *map(format_band_options, (self.source_bands, bands)),
            )
        return bands


@dataclass(frozen=True)
class Bundle:
    """A trained model: the manifest, one ONNX graph per level, and any attachments by name."""

    manifest: Manifest
    """The classes, views, levels and thresholds."""
    graphs: tuple[bytes, ...]
    """The serialized ONNX graph of each level."""
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    """Other files by name, such as the detector."""

    @cached_property
    def id(self) -> str:
        """A hash of the manifest. It identifies the whole bundle, as the manifest has every member's checksum."""
        return compute_checksum(msgspec.json.encode(self.manifest))[:12]

    def replace_manifest_fields(self, **fields: Any) -> Self:
        """Return a copy of the bundle with the manifest's `fields` replaced."""
        manifest = Manifest(**asdict(self.manifest) | fields)
        return type(self)(manifest, self.graphs, self.attachments)

    def with_attachment(self, name: str, content: bytes) -> Self:
        """Return a copy of the bundle with `content` attached as `name`, replacing any attachment of that name."""
        return self._replace_attachments({**self.attachments, name: content})

    def without_attachment(self, name: str) -> Self:
        """Return a copy of the bundle that has no attachment `name`."""
        return self._replace_attachments({key: content for key, content in self.attachments.items() if key != name})

    def _replace_attachments(self, attachments: Mapping[str, bytes]) -> Self:
        checksums = {name: compute_checksum(content) for name, content in sorted(attachments.items())}
        return type(self)(replace(self.manifest, attachments=checksums), self.graphs, attachments)

    def save(self, path: str | Path) -> None:
        """Write the bundle atomically, so that a node never loads a partial file.

        Args:
            path: The output file. An existing file is replaced.

        Raises:
            ChipnodeError: `path` cannot be written.
        """
        path = Path(path)
        members = {level.graph: graph for level, graph in zip(self.manifest.levels, self.graphs, strict=True)}
        members |= {**self.attachments, _MANIFEST_FILENAME: msgspec.json.format(msgspec.json.encode(self.manifest))}
        temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with temporary_path.open("wb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    for name, content in members.items():
                        archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        except OSError as error:
            raise ChipnodeError(f"cannot write {path}: {error.strerror}; choose another output path") from None
        finally:
            temporary_path.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read and verify the bundle file at `path`.

        Raises:
            ChipnodeError: `path` is unreadable, or `read` rejects its contents.
        """
        try:
            with Path(path).open("rb") as file:
                return cls.read(file, str(path))
        except OSError as error:
            raise ChipnodeError(f"cannot read the bundle {path}: {error.strerror}; check the path") from None

    @classmethod
    def read(cls, file: io.BufferedIOBase, name: str) -> Self:
        """Read a bundle and verify its checksums.

        Args:
            file: A seekable binary stream, positioned at its start.
            name: The name of `file` in error messages.

        Returns:
            The verified bundle.

        Raises:
            ChipnodeError: `file` is not a bundle, is corrupt, exceeds `MAX_BUNDLE_BYTES` or has a newer format.
        """
        format_error = ChipnodeError(f"{name} is not a chipnode bundle; make one with `chipnode train`")
        if file.read(2) != b"PK":
            raise format_error
        try:
            with zipfile.ZipFile(file) as archive:
                if _MANIFEST_FILENAME not in archive.namelist():
                    raise format_error
                if sum(member.file_size for member in archive.infolist()) > MAX_BUNDLE_BYTES:
                    raise ChipnodeError(
                        f"{name} unpacks to more than the limit of {MAX_BUNDLE_BYTES >> 20} MiB; train a smaller bundle"
                    )
                manifest_json = archive.read(_MANIFEST_FILENAME)
                header = msgspec.json.decode(manifest_json, type=ManifestHeader)
                if header.format != _FORMAT_NAME:
                    raise format_error
                if header.version > FORMAT_VERSION:
                    raise ChipnodeError(
                        f"{name} has the newer format version {header.version}, and this chipnode reads "
                        f"up to {FORMAT_VERSION}; upgrade chipnode"
                    )
                manifest = msgspec.json.decode(manifest_json, type=Manifest)
                graphs = tuple(_read_verified_member(archive, level.graph, level.sha256) for level in manifest.levels)
                attachments = {
                    path: _read_verified_member(archive, path, sha) for path, sha in manifest.attachments.items()
                }
        except ChipnodeError:
            raise
        except _CORRUPTION_ERRORS as error:
            raise ChipnodeError(f"{name} is damaged ({error}); copy or train it again") from None
        return cls(manifest, graphs, attachments)


def _read_verified_member(archive: zipfile.ZipFile, name: str, sha256: str) -> bytes:
    content = archive.read(name)
    if compute_checksum(content) != sha256:
        raise ValueError(f"the checksum of {name} is wrong")
    return content


def compute_checksum(content: bytes) -> str:
    """Return the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()
