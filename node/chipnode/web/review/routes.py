"""The review page's HTTP routes: cards, thumbnails and changes to labels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from chipnode.files.images import read_chip
from chipnode.files.text import path_to_text
from chipnode.imaging.thumbnails import encode_thumbnail
from chipnode.recognition.bundle import Modality
from chipnode.recording.entry import RecordedChip
from chipnode.utils.errors import ChipnodeError
from chipnode.web.review.card_index import CardFilter, CardIndex
from chipnode.web.review.cards import Card
from chipnode.web.review.label_store import CardLabel, LabelConflictError, LabelStore, compute_version, get_common_label
from chipnode.web.review.saved_lists import ListRow
from chipnode.web.review.summary import SummaryBuilder
from chipnode.web.server import JsonObject, build_json_response, parse_query

_THUMBNAIL_SIDE = 192
"""The maximum side of a thumbnail, in pixels: slightly more than its size on the widest page."""
_MAX_BODY_BYTES = 1 << 14


class _CardQuery(CardFilter):
    """The query parameters of `GET /cards`."""

    show: Literal["open", "all"] = "open"
    after: str | None = None
    """The key of the last card that the page has."""


class _SaveCard(Struct, tag="save"):
    """Save `chip_ids` with `label`, or with their present labels if it is absent."""

    key: str
    version: str
    chip_ids: list[str]
    label: CardLabel | None = None


class _ClearCard(Struct, tag="clear"):
    key: str
    version: str


class _UndoChange(Struct, tag="undo"):
    key: str
    token: str


class _RenameClass(Struct, tag="rename"):
    modality: Modality | None
    name: str
    new_name: str


_Change = _SaveCard | _ClearCard | _UndoChange | _RenameClass
"""The body of `PUT /labels`. Its key `type` selects the change."""


def create_routes(card_index: CardIndex, label_store: LabelStore) -> list[Route]:
    """Create the review page's dynamic routes.

    Args:
        card_index: The source of cards and chips.
        label_store: Where labels are read and written.

    Returns:
        The routes that list cards, serve a thumbnail and change labels.
    """
    summary_builder = SummaryBuilder(card_index, label_store)
    serialize_card: Callable[[Card, Sequence[ListRow]], JsonObject] = partial(_serialize_card, card_index)

    async def list_cards(request: Request) -> Response:
        query = parse_query(request, _CardQuery)
        excluded_keys = label_store.read_keys() if query.show == "open" else ()
        cards = card_index.get_page(query, excluded_keys, query.after)
        body: JsonObject = {
            "cards": [serialize_card(card, label_store.read_card(card.key)) for card in cards],
            "summary": summary_builder.build_summary(),
        }
        if query.after is None:
            body["count"] = card_index.count_cards(query, excluded_keys)
        return build_json_response(body)

    async def get_thumbnail(request: Request) -> Response:
        card = card_index.get_card(request.path_params["key"])
        chip_id = request.path_params["chip_id"]
        # A saved chip is shown from its own file, which is what `train` reads, and which outlives the recording.
        if row := next((row for row in label_store.read_card(card.key) if row.chip_id == chip_id), None):
            pixels = read_chip(label_store.directory / row.cells["path"])
        else:
            pixels = _read_card_chip(card_index, card, chip_id).message.get_pixels()[0]
        return Response(encode_thumbnail(pixels, _THUMBNAIL_SIDE), media_type="image/png")

    def apply_change(change: _Change) -> str | None:
        """Apply `change`, and return its undo token if it has one."""
        match change:
            case _RenameClass():
                summary_builder.rename_class(change.modality, change.name, change.new_name)
            case _UndoChange():
                label_store.undo_change(change.key, change.token)
            case _ClearCard():
                return label_store.clear_card(card_index.get_card(change.key).key, change.version)
            case _SaveCard():
                card = card_index.get_card(change.key)
                if change.label != CardLabel("skip") and (problem := summary_builder.get_problem(card.modality)):
                    raise ChipnodeError(problem)
                read_card_chip = partial(_read_card_chip, card_index, card)
                return label_store.change_card(
                    card.key, change.version, change.label, change.chip_ids, read_card_chip, card.modality
                )
        return None

    async def change_labels(request: Request) -> Response:
        # A cross-origin PUT requires a CORS preflight, which fails. The Origin check is a second defence.
        if request.headers.get("origin") not in (None, f"http://{request.headers['host']}"):
            return PlainTextResponse("only the review page may change a label", 403)
        if int(request.headers.get("content-length", _MAX_BODY_BYTES)) >= _MAX_BODY_BYTES:
            return PlainTextResponse(f"a change's Content-Length must be below {_MAX_BODY_BYTES} bytes", 413)
        change: _Change = msgspec.json.decode(await request.body(), type=_Change)
        body: JsonObject = {}
        status_code = 200
        try:
            body["undo_token"] = apply_change(change)
        except ChipnodeError as error:
            body["error"] = str(error)
            status_code = 409 if isinstance(error, LabelConflictError) else 400
        except OSError as error:
            body["error"] = f"cannot write to {path_to_text(label_store.directory)}: {error.strerror}"
            status_code = 507
        # A failure has the card's state too, so that the page always shows what is on disk.
        if not isinstance(change, _RenameClass):
            body["card"] = serialize_card(card_index.get_card(change.key), label_store.read_card(change.key))
        response = build_json_response(body | {"summary": summary_builder.build_summary()})
        response.status_code = status_code
        return response

    return [
        Route("/cards", list_cards),
        Route("/cards/{key}/{chip_id}.png", get_thumbnail),
        Route("/labels", change_labels, methods=["PUT"]),
    ]


def _read_card_chip(card_index: CardIndex, card: Card, chip_id: str) -> RecordedChip:
    location = next((chip.location for chip in card.sample if chip.id == chip_id), None)
    if location is None:
        raise ChipnodeError(f"the card {card.key} has no chip with the id {chip_id!r:.40}; reload the page")
    if not card_index.is_available(location):
        raise ChipnodeError("the recorder has deleted the file with a chip of this card, so that chip cannot be saved")
    return card_index.read_chip(location)


def _serialize_card(card_index: CardIndex, card: Card, rows: Sequence[ListRow]) -> JsonObject:
    """Describe `card` and its saved `rows`. Its chips are the sample, then the saved chips that are not in it."""
    chips: dict[str, JsonObject] = {
        chip.id: {"id": chip.id, "label": None, "is_available": card_index.is_available(chip.location)}
        for chip in card.sample
    }
    for row in rows:
        if row.kind != "skip":
            chips[row.chip_id] = {"id": row.chip_id, "label": CardLabel(row.kind, row.label), "is_available": True}
    fields = msgspec.structs.asdict(card)
    del fields["sample"]
    return fields | {"chips": [*chips.values()], "label": get_common_label(rows), "version": compute_version(rows)}
