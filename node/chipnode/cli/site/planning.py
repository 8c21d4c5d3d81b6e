"""Validation of a site file, and completion of the settings that it omits."""

import socket
from pathlib import Path

from chipnode.cli.site.endpoints import (
    NODE_INPUT_OPTIONS,
    connect_endpoints,
    get_output_address,
    get_output_keys,
    reserve_endpoints,
)
from chipnode.cli.site.tables import Site, SiteTable, read_site
from chipnode.cli.site.validation import (
    check_alert_zones,
    check_alerts,
    check_feed,
    check_host_names,
    check_models,
    check_paths,
    check_sensors,
    load_router,
)
from chipnode.deployment.site.directories import compute_site_id
from chipnode.deployment.site.plan import NodeConnection, ProcessPlan, SitePlan
from chipnode.server.router import ModelRouter
from chipnode.utils.directories import get_state_root

JOB_DRAIN_S = 30
"""The default `drain_s` of `alerts` in a site that reads only files."""


def plan_site(site_path: Path, runtime_directory: Path) -> SitePlan:
    """Validate a site file, with its bundles, files and addresses, and connect its processes.

    Args:
        site_path: The TOML file.
        runtime_directory: The private directory for the site's sockets.

    Returns:
        The complete settings of each process.

    Raises:
        ChipnodeError: The file is invalid. The message names the table and the key.
    """
    site = read_site(site_path)
    node_settings = site.node.parse_options()["settings"]
    for table in site.consumers:
        table.parse_options()
    check_paths(site)
    check_host_names(site)
    router = load_router(site.node, node_settings)
    for feed in site.feeds:
        _set_sensors(feed)
        if "model" not in feed.settings:
            feed.settings["model"] = [_select_bundle(feed, site.node, router, node_settings.routes)]
    check_sensors(site)
    file_feed_names = {feed.name for feed in site.feeds if check_feed(feed)}
    check_models(site)
    is_job = bool(site.feeds) and len(file_feed_names) == len(site.feeds)
    if site.alerts:
        _set_alerts_defaults(site.alerts, runtime_directory if is_job else None)
        check_alerts(site.alerts)
        check_alert_zones(site, site.alerts)
        if site.console:
            _connect_history(site.console, site.alerts)

    is_lossless = node_settings.pull or (is_job and _can_default_to_lossless(site))
    site.node.settings["pull"] = [str(is_lossless)]
    site.node.settings.setdefault("name", [f"{socket.gethostname()}:{site_path.stem}"])
    for feed in site.feeds:
        _set_push(feed, is_lossless)
    reserve_endpoints(site)
    connect_endpoints(site, runtime_directory)
    plans = {
        table.name: ProcessPlan(table.name, table.command, table.settings, table.name in file_feed_names)
        for table in site.tables
    }
    return SitePlan(
        plans["serve"],
        [plans[table.name] for table in site.consumers],
        [plans[table.name] for table in site.feeds],
        NodeConnection(get_output_address(site.node), get_output_keys(site.node)) if is_lossless else None,
    )


def _set_sensors(feed: SiteTable) -> None:
    """Default the sensor to the table's name, with the suffixes `-1`, `-2` and so on for several sources."""
    name = feed.name.partition(".")[2]
    source_count = len(feed.settings["sources"])
    sensors = [name] if source_count == 1 else [f"{name}-{index + 1}" for index in range(source_count)]
    feed.settings.setdefault("sensor", sensors)


def _select_bundle(feed: SiteTable, node: SiteTable, router: ModelRouter, routes: dict[str, str]) -> str:
    """Return the path of the bundle that the node routes all of the sensors of `feed` to."""
    paths = [
        path
        for path, model in zip(node.settings["bundles"], router.models, strict=True)
        if all(model.accepts_route(None, routes.get(sensor)) for sensor in feed.settings["sensor"])
    ]
    if len(paths) != 1:
        raise feed.make_error("model", "the node has several bundles; set `model`, or a `route` in [serve]")
    return paths[0]


def _set_alerts_defaults(alerts: SiteTable, job_directory: Path | None) -> None:
    """Give `alerts` a journal that no other site uses. A job's is in `job_directory`, so each run starts empty."""
    if job_directory:
        alerts.settings.setdefault("state", [str(job_directory / "alerts")])
        alerts.settings.setdefault("drain-s", [str(JOB_DRAIN_S)])
    else:
        alerts.settings.setdefault("state", [str(get_state_root() / f"site-{compute_site_id(alerts.site_path)}")])


def _connect_history(console: SiteTable, alerts: SiteTable) -> None:
    """Give `console` the history of `alerts`, unless there is none, or the two are connected to different nodes."""
    has_same_nodes = {*alerts.get_values("connect")} == {*console.get_values("connect")}
    if has_same_nodes and alerts.parse_options()["max_history_mb"]:
        console.settings.setdefault("alerts-state", alerts.settings["state"])


def _can_default_to_lossless(site: Site) -> bool:
    """Return `False` if the file asks for real time: by a console, a budget, or its own connections to the node."""
    return not (
        site.console
        or site.node.settings.keys() & {"pull", "budget-ms", "keys", *NODE_INPUT_OPTIONS}
        or any("to" in feed.settings for feed in site.feeds)
    )


def _set_push(feed: SiteTable, is_lossless: bool) -> None:
    if "to" in feed.settings:
        return
    if "push" in feed.settings and feed.parse_options()["push"] != is_lossless:
        raise feed.make_error("push", "it must equal `pull` in [serve]; remove it")
    feed.settings["push"] = [str(is_lossless)]
