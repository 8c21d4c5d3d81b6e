"""The state of a whole review, as the page shows it: progress, palettes with their counts, and training commands."""

import shlex
from collections import Counter, defaultdict

from msgspec import Struct

from chipnode.files.csv_table import unescape_cell
from chipnode.files.text import path_to_text
from chipnode.recognition.bundle import Modality
from chipnode.recording.extraction import CHIP_LIST_NAME
from chipnode.recording.modality import parse_modality
from chipnode.utils.errors import ChipnodeError
from chipnode.web.review.card_index import CardIndex
from chipnode.web.review.class_order import ClassOrder
from chipnode.web.review.label_store import UNKNOWN_LIST_NAME, LabelStore, parse_class_name
from chipnode.web.review.saved_lists import ListRow

AMBIGUOUS_MODALITY_MESSAGE = (
    "the recording may mix radar and thermal chips, and does not state this card's modality; "
    "restart `chipnode review` with --modality SENSOR=sar or --modality SENSOR=thermal"
)


class PaletteClass(Struct):
    """A class that the page offers. `index` selects its keyboard shortcut."""

    name: str
    index: int
    card_count: int
    chip_count: int
    is_in_bundle: bool


class Palette(Struct):
    """The classes of one modality. The counts are of the whole output directory, as `train` reads it."""

    modality: Modality | None
    classes: list[PaletteClass]
    train_command: str
    problem: str | None
    """Why cards of this modality cannot be labelled, if so."""


class ReviewSummary(Struct):
    """The progress of a review."""

    card_count: int
    done_count: int
    """The number of this recording's cards that are labelled or skipped."""
    other_count: int
    """The number of saved cards that are not in this recording."""
    unknown_count: int
    skipped_count: int
    sensors: list[str]
    palettes: list[Palette]


class SummaryBuilder:
    """The source of a review's `ReviewSummary`, and the owner of its palettes.

    Args:
        card_index: The recording's cards.
        label_store: The saved labels.
    """

    def __init__(self, card_index: CardIndex, label_store: LabelStore) -> None:
        self._card_index = card_index
        self._catalog = card_index.catalog
        self._label_store = label_store
        self._class_order = ClassOrder(label_store.directory)
        self._modalities = self._catalog.get_modalities()
        self._is_ambiguous = self._catalog.is_unknown_modality_ambiguous()
        self._used_classes = defaultdict[Modality | None, set[str]](set)
        """The classes that have had a chip in this run. They stay in the palette after an undo."""
        self._counted_rows: dict[str, list[ListRow]] = {}
        """The rows, by card key, that the counts below include."""
        self._card_counts = Counter[tuple[Modality | None, str]]()
        self._chip_counts = Counter[tuple[Modality | None, str]]()
        self._kind_counts = Counter[str]()
        self._done_count = 0

    def get_problem(self, modality: Modality | None) -> str | None:
        """Return why the chips of a card with `modality` cannot be saved, or `None` if they can."""
        return AMBIGUOUS_MODALITY_MESSAGE if modality is None and self._is_ambiguous else None

    def build_summary(self) -> ReviewSummary:
        """Count the labels that are on disk now."""
        self._update_counts()
        palettes = []
        for modality in self._modalities:
            problem = self.get_problem(modality)
            bundle_classes = [] if problem else self._catalog.get_classes(modality)
            names = [] if problem else [*bundle_classes, *sorted(self._used_classes[modality])]
            palette_classes = [
                PaletteClass(
                    name,
                    index,
                    self._card_counts[modality, name],
                    self._chip_counts[modality, name],
                    name in bundle_classes,
                )
                for index, name in enumerate(self._class_order.add_classes(modality, names))
                if name in names
            ]
            palettes.append(Palette(modality, palette_classes, self._format_train_command(modality), problem))
        return ReviewSummary(
            self._card_index.card_count,
            self._done_count,
            len(self._counted_rows) - self._done_count,
            self._kind_counts["never"],
            self._kind_counts["skip"],
            self._catalog.get_sensors(),
            palettes,
        )

    def rename_class(self, modality: Modality | None, name: str, new_name: str) -> None:
        """Rename a class of `modality` in the chip list and in the palette.

        Raises:
            ChipnodeError: `name` is a class of the bundle or of no chip, or `new_name` is invalid or another class.
            OSError: The chip list cannot be written.
        """
        new_name = parse_class_name(new_name)
        bundle_classes = self._catalog.get_classes(modality)
        if name in bundle_classes:
            raise ChipnodeError(f"{name!r} is a class of the bundle, so it must match the earlier training data")
        if name not in self._used_classes[modality]:
            raise ChipnodeError(f"there is no class {name!r}; reload the page")
        other_names = {other.casefold() for other in (*bundle_classes, *self._used_classes[modality])}
        if new_name.casefold() in other_names - {name.casefold()}:
            raise ChipnodeError(f"{new_name!r} is another class, and a merge could not be undone; relabel the cards")
        self._label_store.rename_class(name, new_name, lambda row: self._get_row_modality(row) == modality)
        self._class_order.rename_class(modality, name, new_name)
        self._used_classes[modality] = self._used_classes[modality] - {name} | {new_name}

    def _update_counts(self) -> None:
        """Count only the cards that have changed, so that the time does not depend on the number of saved cards."""
        changed_cards = self._label_store.drain_changed_cards()
        self._add_cards({key: self._counted_rows.pop(key) for key in changed_cards if key in self._counted_rows}, -1)
        saved_cards = {key: rows for key, rows in changed_cards.items() if rows}
        self._add_cards(saved_cards, 1)
        self._counted_rows |= saved_cards

    def _add_cards(self, rows_by_key: dict[str, list[ListRow]], sign: int) -> None:
        """Add cards to the counts if `sign` is 1, or subtract them if it is -1."""
        self._done_count += sign * self._card_index.count_keys(rows_by_key)
        for rows in rows_by_key.values():
            self._kind_counts[rows[0].kind] += sign
            chip_counts = Counter((self._get_row_modality(row), row.label) for row in rows if row.label)
            for (modality, name), chip_count in chip_counts.items():
                self._chip_counts[modality, name] += sign * chip_count
                self._card_counts[modality, name] += sign
                if sign > 0:
                    self._used_classes[modality].add(name)

    def _get_row_modality(self, row: ListRow) -> Modality | None:
        """Return the modality of a row's cell, or else of its sensor, or else the recording's only one."""
        return (
            parse_modality(row.cells.get("modality"))
            or self._catalog.modalities.resolve_sensor(unescape_cell(row.cells.get("sensor", "")))
            or (self._modalities[0] if len(self._modalities) == 1 else None)
        )

    def _format_train_command(self, modality: Modality | None) -> str:
        directory = self._label_store.directory
        arguments = ["chipnode", "train", "OLD_DATA", path_to_text(directory / CHIP_LIST_NAME)]
        # The default recipe of each modality has the modality's name.
        arguments += ["--unknown", path_to_text(directory / UNKNOWN_LIST_NAME), "--recipe", modality or "RECIPE"]
        if bundle := self._catalog.get_bundle(modality):
            if bundle.scale != "linear":
                arguments += ["--scale", bundle.scale]
            if bundle.has_detector:
                arguments += ["--detector", "OLD_BUNDLE"]
        return shlex.join([*arguments, "--out", f"new-{modality}.chipnode" if modality else "new.chipnode"])
