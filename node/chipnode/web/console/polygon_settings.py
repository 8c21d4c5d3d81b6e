"""The settings for a polygon that an operator has drawn, checked by the parser of `detect`."""

import json
import shlex
from typing import Annotated, Literal

from msgspec import Meta, Struct

from chipnode.geometry.polygons import parse_polygon
from chipnode.geometry.zones import check_zone_name
from chipnode.web.server import JsonObject


class PolygonQuery(Struct):
    """The query parameters of `GET /setting`."""

    option: Literal["zone", "ignore"]
    sensor: str
    # Only numbers are accepted, because `parse_polygon` reads any other text as a file's path.
    vertices: Annotated[str, Meta(pattern=r"\A[0-9]{1,6}(,[0-9]{1,6})*\Z", max_length=10_000)]
    name: str = ""


def format_polygon_settings(query: PolygonQuery) -> JsonObject:
    """Return the polygon of `query` as `command_line`, quoted for a POSIX shell, and as a line of `toml`.

    Raises:
        ChipnodeError: `detect` would reject the polygon or the zone's name.
    """
    parse_polygon(query.vertices)
    names = [query.sensor, check_zone_name(query.name)] if query.option == "zone" else [query.sensor]
    value = "=".join([*names, query.vertices])
    separator = "=" if value.startswith("-") else " "
    return {
        "command_line": f"--{query.option}{separator}{shlex.quote(value)}",
        "toml": f"{query.option} = {json.dumps([value], ensure_ascii=False)}",
    }
