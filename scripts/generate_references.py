"""`make docs`: write the reference pages that are generated from the code."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import get_args, get_origin

import griffe
import msgspec

import chipnode
import chipnode_export
from chipnode.cli.app import get_command_arguments, make_app
from chipnode.cli.commands import COMMANDS
from chipnode.recognition.views import AnyView
from chipnode_export.levels import LEVEL_KINDS
from chipnode_export.training.recipe import LevelConfig, Recipe, RecipeChoice, RecipeOption

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "docs" / "reference"

_NOTICE = "<!-- Generated from the code by `make docs`. Edit the docstrings, not this page. -->"
_TOML_TYPES = {bool: "boolean", int: "integer", float: "number", Path: "path"}
_RESULT_CLASSES = (
    "chipnode.pipeline.records.DetectionRecord",
    "chipnode.protocol.messages.DecisionMessage",
    "chipnode.protocol.messages.TrackMessage",
    "chipnode.protocol.messages.ConfirmedTrackMessage",
    "chipnode.protocol.messages.StatusMessage",
    "chipnode.recognition.bundle.Bundle",
    "chipnode_export.evaluation.evaluator.EvaluationResult",
    "chipnode_export.metrics.ClassificationMetrics",
    "chipnode_export.evaluation.evaluator.ChipMetrics",
    "chipnode.recognition.training_record.ClassMetrics",
    "chipnode_export.metrics.TrackMetrics",
    "chipnode_export.detection.scoring.DetectionMetrics",
)
"""The classes that public functions return, and that programs do not import."""
_INTERNAL_MEMBERS = {
    "Bundle.replace_manifest_fields",
    "Bundle.with_attachment",
    "Detector.process",
    "Recognizer.build_decisions",
    "Recognizer.compute_masses",
    "Recognizer.infer_batch",
    "Recognizer.to_mass_dict",
    "Recognizer.views",
}
"""The members of public classes that only chipnode's other packages use."""

_SETTINGS_INTRODUCTION = """\
chipnode reads three kinds of TOML file. In each, a relative path is resolved against the file's directory.

- A **config file**, given with `--config`, holds the options of one command. The command line overrides it.
- A **site file**, given to `chipnode run`, has the tables `[serve]`, `[detect.NAME]` for each camera, and optionally
  `[alerts]` and `[console]`. Each table takes that command's config keys. [Run a site](../how-to/run-a-site.md) has an
  example.
- A **recipe**, given to `chipnode train --recipe`, defines a cascade. [Recipes](recipes.md) explains how they work.

A config key is an option's name without `--`. Hyphens and underscores are interchangeable, and a list with one item can
be written as that item. [Command line](command-line.md) describes each option.

```toml
# main.toml, for `chipnode serve --config main.toml`
bundles = ["vehicles.chipnode"]
budget_ms = 20
listen = "tcp://127.0.0.1:5555"
```"""


def render_pages() -> dict[str, str]:
    """Return the Markdown of each generated page, by file name."""
    blocks_by_name = {
        "command-line.md": _render_command_line(),
        "settings.md": _render_settings(),
        "python-api.md": _render_python_api(),
    }
    return {name: "\n\n".join(filter(None, (_NOTICE, *blocks))) + "\n" for name, blocks in blocks_by_name.items()}


def _render_command_line() -> Iterator[str]:
    yield "# Command line"
    yield (
        "`chipnode COMMAND --help` prints the same text. The exit status is 0 on success, 1 for an error, and 2 for "
        "invalid usage."
    )
    yield _render_table(
        ("Group", "Command", "Purpose"),
        (
            (group, f"[`{name}`](#chipnode-{name})", summary)
            for group, summaries in COMMANDS.items()
            for name, summary in summaries.items()
        ),
    )
    app = make_app(COMMANDS)
    for name in _list_commands():
        with app.app_stack([name]):
            text = app[name].generate_docs(heading_level=2, usage_name=f"chipnode {name}")
        yield text.replace(f"## {name}", f"## chipnode {name}", 1).strip()


def _render_settings() -> Iterator[str]:
    yield "# Settings files"
    yield _SETTINGS_INTRODUCTION
    yield "## Config and site files"
    for name in _list_commands():
        arguments = [argument for argument in get_command_arguments(name) if argument.show]
        if any("--config" in argument.names for argument in arguments):
            yield f"### [`{name}`](command-line.md#chipnode-{name})"
            yield _render_table(
                ("Key", "Type", "Default"),
                (
                    (
                        f"`{argument.name.removeprefix('--').replace('-', '_')}`",
                        _describe_toml_type(argument.hint),
                        _format_default(argument.field_info.default),
                    )
                    for argument in arguments
                    if argument.name != "--config"
                ),
            )
    yield "## Recipes"
    tables = {
        "Top-level keys": Recipe,
        "`[[levels]]`": LevelConfig,
        "`[[choices]]`": RecipeChoice,
        "`[choices.options.NAME]`": RecipeOption,
        **{f"The view `{view.__struct_config__.tag}`": view for view in get_args(AnyView)},
        **{f"The `settings` of the level kind `{kind}`": level for kind, level in LEVEL_KINDS.items()},
    }
    for title, struct_type in tables.items():
        yield f"### {title}"
        yield inspect.getdoc(struct_type).partition("\n\n")[0]
        yield _render_table(
            ("Key", "Default", "Meaning"),
            (
                (f"`{field.encode_name}`", _format_field_default(field), _get_attribute_doc(struct_type, field.name))
                for field in msgspec.structs.fields(struct_type)
            ),
        )


def _render_python_api() -> Iterator[str]:
    yield "# Python API"
    yield (
        "`chipnode` runs bundles and talks to nodes. `chipnode_export` trains them, and needs the extra `train`. "
        "Every error in a user's input raises `ChipnodeError`. The classes with no package name are returned by these "
        "functions, or yielded by `Subscriber`. [The wire format](wire.md) describes the other messages."
    )
    for package in (chipnode, chipnode_export):
        for name in package.__all__:
            yield from _render_object(_load_object(getattr(package, name)), f"{package.__name__}.{name}", "##")
    for path in _RESULT_CLASSES:
        module_name, _, name = path.rpartition(".")
        yield from _render_object(_load_object(getattr(import_module(module_name), name)), name, "##")


def _render_object(definition: griffe.Object, title: str, heading: str) -> Iterator[str]:
    yield f"{heading} `{title}`"
    function = definition.members.get("__init__") if definition.is_class else definition
    if function:
        yield f"```python\n{function.signature(name=definition.name)}\n```"
    if definition.docstring:
        yield from _render_docstring(definition.docstring)
    if definition.is_class:
        members = [
            member
            for name, member in definition.members.items()
            if not name.startswith("_") and f"{definition.name}.{name}" not in _INTERNAL_MEMBERS
        ]
        yield _render_table(
            ("Attribute", "Type", "Meaning"),
            (
                (f"`{member.name}`", f"`{member.annotation}`" if member.annotation else "", _get_text(member))
                for member in members
                if member.is_attribute and (member.docstring or not function)
            ),
        )
        for member in members:
            if member.is_function and member.docstring:
                yield from _render_object(member, f"{definition.name}.{member.name}", heading + "#")


def _render_docstring(docstring: griffe.Docstring) -> Iterator[str]:
    for section in docstring.parse("google", warnings=False, returns_multiple_items=False, returns_named_value=False):
        match section:
            case griffe.DocstringSectionText():
                yield section.value
            case griffe.DocstringSectionParameters() | griffe.DocstringSectionAttributes():
                rows = ((f"`{item.name}`", item.description) for item in section.value)
                yield _render_table((section.kind.value.title().removesuffix("s"), "Meaning"), rows)
            case griffe.DocstringSectionRaises():
                yield from (f"**Raises `{item.annotation}`:** {item.description}" for item in section.value)
            case griffe.DocstringSectionExamples():
                yield from (f"```python\n{text}\n```" for _, text in section.value)
            case griffe.DocstringSectionAdmonition():
                yield f"```python\n{section.value.contents}\n```"
            case _:
                yield from (f"**{section.kind.value.title()}:** {item.description}" for item in section.value)


def _render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, or an empty string if there are no `rows`."""
    lines = [
        "| " + " | ".join(re.sub(r"\s+", " ", cell).replace("|", r"\|") for cell in row) + " |"
        for row in (header, *rows)
    ]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]]) if lines[1:] else ""


def _list_commands() -> list[str]:
    return [name for summaries in COMMANDS.values() for name in summaries]


def _describe_toml_type(hint: object) -> str:
    if get_origin(hint) is tuple:
        return f"list of {_describe_toml_type(get_args(hint)[0])}s"
    return next((name for kind, name in _TOML_TYPES.items() if kind in (hint, *get_args(hint))), "string")


def _format_field_default(field: msgspec.structs.FieldInfo) -> str:
    if field.required:
        return _format_default(inspect.Parameter.empty)
    return "" if field.default is msgspec.NODEFAULT else _format_default(field.default)


def _format_default(value: object) -> str:
    if value is inspect.Parameter.empty:
        return "Required"
    return "" if value in (None, (), "") else f"`{json.dumps(value, default=str)}`"


def _get_attribute_doc(owner: type, name: str) -> str:
    """Return the docstring of the attribute `name` in `owner` or the nearest base class that has one."""
    base_classes = (_load_object(base) for base in owner.__mro__ if base.__module__.startswith("chipnode"))
    return next(filter(None, (_get_text(base.members[name]) for base in base_classes if name in base.members)), "")


def _get_text(definition: griffe.Object) -> str:
    return definition.docstring.value if definition.docstring else ""


def _load_object(value: type) -> griffe.Object:
    """Return the parsed source of a class or function. Unlike the object itself, it has its attributes' docstrings."""
    return _load_module(value.__module__)[value.__qualname__]


@cache
def _load_module(name: str) -> griffe.Module:
    path = Path(import_module(name).__file__)
    return griffe.visit(name, path, path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for file_name, markdown in render_pages().items():
        (REFERENCE_DIRECTORY / file_name).write_text(markdown, encoding="utf-8")
