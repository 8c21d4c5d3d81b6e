"""The sensors, modalities and classes that occur in a recording."""

from collections.abc import Sequence

from chipnode.recognition.bundle import Modality
from chipnode.recognition.decision import FRAME_KEY, OTHER_KEY
from chipnode.recording.entry import BundleSummary, RecordedChip
from chipnode.recording.modality import ModalityResolver

_MAX_NAMES = 1024
"""The limit on the number of sensors, and of class names and bundle ids for each."""


class _Source:
    """What the decisions on one sensor's chips of one modality reveal."""

    def __init__(self) -> None:
        self.classes: set[str] = set()
        self.bundle_ids: set[str] = set()
        self.bundle: BundleSummary | None = None


class RecordingCatalog:
    """The sensors, modalities and classes of a recording. A modality of `None` is unknown.

    Args:
        default_modalities: The `defaults` of `ModalityResolver`.
    """

    def __init__(self, default_modalities: Sequence[str] = ()) -> None:
        self.modalities = ModalityResolver(default_modalities)
        self._sources: dict[tuple[str, Modality | None], _Source] = {}

    def add_chip(self, chip: RecordedChip) -> Modality | None:
        """Record the next chip of the recording, and return its modality as far as it is known."""
        modality = self.modalities.resolve_chip(chip)
        key = chip.message.sensor, modality
        if (source := self._sources.get(key)) is None:
            if len(self._sources) == _MAX_NAMES:
                return modality
            source = self._sources.setdefault(key, _Source())
        if (decision := chip.decision) and max(len(source.classes), len(source.bundle_ids)) < _MAX_NAMES:
            if chip.bundle:
                source.bundle = chip.bundle
                source.classes.update(chip.bundle.classes)
            elif decision.best is not None:
                source.classes.update(decision.masses or (decision.best,))
            if decision.model:
                source.bundle_ids.add(decision.model)
        return modality

    def get_sensors(self) -> list[str]:
        """Return the names of the sensors, sorted."""
        return sorted({sensor for sensor, _ in self._sources})

    def get_modalities(self) -> list[Modality | None]:
        """Return the modalities of the chips, in order of first occurrence."""
        return [*self._group_sources()]

    def get_classes(self, modality: Modality | None) -> list[str]:
        """Return the sorted classes of the bundles that classified chips of `modality`."""
        sources = self._group_sources().get(modality, [])
        return sorted({name for source in sources for name in source.classes} - {OTHER_KEY, FRAME_KEY})

    def get_bundle(self, modality: Modality | None) -> BundleSummary | None:
        """Return a bundle that classified chips of `modality`, if the recording describes one."""
        return next((source.bundle for source in self._group_sources().get(modality, []) if source.bundle), None)

    def is_unknown_modality_ambiguous(self) -> bool:
        """Return whether chips of unknown modality may differ in modality from other chips of the recording.

        They may if the other chips state a modality, or if two of the sensors were classified by different bundles.
        """
        groups = self._group_sources()
        id_sets = [source.bundle_ids for source in groups.get(None, []) if source.bundle_ids]
        return None in groups and (len(groups) > 1 or any(ids.isdisjoint(id_sets[0]) for ids in id_sets))

    def _group_sources(self) -> dict[Modality | None, list[_Source]]:
        groups: dict[Modality | None, list[_Source]] = {}
        for (sensor, modality), source in self._sources.items():
            groups.setdefault(modality or self.modalities.resolve_sensor(sensor), []).append(source)
        return groups
