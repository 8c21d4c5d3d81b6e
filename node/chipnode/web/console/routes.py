"""The console's HTTP routes. None of them changes anything."""

import time
from collections.abc import Callable

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from chipnode.alerts.history.queries import EventQuery, ImageKind
from chipnode.web.console.polygon_settings import PolygonQuery, format_polygon_settings
from chipnode.web.console.recent_chips import ChipQuery
from chipnode.web.console.state import DashboardState
from chipnode.web.server import build_json_response, parse_query


class _ImageQuery(Struct):
    event: str
    kind: ImageKind


def build_routes(dashboard: DashboardState, clock: Callable[[], float] = time.monotonic) -> list[Route]:
    """Return the routes that serve `dashboard`, whose times are on `clock`."""

    async def get_state(request: Request) -> Response:
        # Read pending messages first: after a stall of this process, the nodes would otherwise appear offline.
        dashboard.poll_subscribers(clock())
        return build_json_response(dashboard.to_json(clock(), parse_query(request, ChipQuery)))

    async def get_chips(request: Request) -> Response:
        return build_json_response({"chips": dashboard.chips.get_all()})

    async def get_events(request: Request) -> Response:
        return build_json_response(dashboard.history.to_json(parse_query(request, EventQuery)))

    async def get_image(request: Request) -> Response:
        query = parse_query(request, _ImageQuery)
        if not (image := dashboard.history.read_image(query.event, query.kind)):
            return PlainTextResponse(f"the history has no {query.kind} for this event", 404)
        return Response(image, media_type="image/jpeg" if query.kind == "snapshot" else "image/png")

    async def get_setting(request: Request) -> Response:
        return build_json_response(format_polygon_settings(parse_query(request, PolygonQuery)))

    return [
        Route("/state", get_state),
        Route("/chips", get_chips),
        Route("/events", get_events),
        Route("/image", get_image),
        Route("/setting", get_setting),
    ]
