"""The modality of recorded chips, which keeps radar and thermal chips out of each other's training data."""

from collections.abc import Sequence
from typing import get_args

from chipnode.protocol.sensor_filter import SensorFilter
from chipnode.recognition.bundle import Modality
from chipnode.recording.entry import RecordedChip
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.expiring_dict import ExpiringDict

_MODALITY_BY_NAME: dict[str, Modality] = {name: name for name in get_args(Modality)}
_MAX_SENSORS = 4096


def parse_modality(text: str | None) -> Modality | None:
    """Return the modality named by `text` in any letter case, or `None` if it names none."""
    return _MODALITY_BY_NAME.get((text or "").lower())


class ModalityResolver:
    """The modality of each chip of a recording.

    A node records the bundle that classified a chip. A late chip has no bundle, so it takes the modality of its
    sensor's other chips.

    Args:
        defaults: `SENSOR=MODALITY` or `MODALITY`, for sensors whose modality the recording does not state. `SENSOR`
            is a `SensorFilter` pattern. The first match applies.

    Raises:
        ChipnodeError: An item of `defaults` has an invalid modality.
    """

    def __init__(self, defaults: Sequence[str] = ()) -> None:
        self._defaults: list[tuple[SensorFilter, Modality]] = []
        self._modality_by_sensor = ExpiringDict[str, Modality](max_size=_MAX_SENSORS)
        for default in defaults:
            pattern, _, name = default.rpartition("=")
            if (modality := parse_modality(name)) is None:
                raise ChipnodeError(f"--modality is {default!r}; pass sar or thermal, optionally after SENSOR=")
            self._defaults.append((SensorFilter([pattern or "*"]), modality))

    def resolve_chip(self, chip: RecordedChip) -> Modality | None:
        """Return the modality of `chip`, or `None` if it is unknown so far. Pass the chips in recording order."""
        sensor = chip.message.sensor
        modality = parse_modality(chip.bundle.modality if chip.bundle else chip.message.modality)
        if modality and self._modality_by_sensor.get(sensor) != modality:
            self._modality_by_sensor.put(sensor, modality)
            self._modality_by_sensor.evict()
        return modality or self.resolve_sensor(sensor)

    def resolve_sensor(self, sensor: str) -> Modality | None:
        """Return the latest modality that was stated for `sensor`, or else its default, or else `None`."""
        return self._modality_by_sensor.get(sensor) or next(
            (modality for sensor_filter, modality in self._defaults if sensor in sensor_filter), None
        )
