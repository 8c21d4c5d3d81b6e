"""Argument parsing, command dispatch, and conversion of user errors to one-line messages."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from cyclopts import App, ArgumentCollection, CycloptsError, Group, Parameter

from chipnode.cli.config import apply_config
from chipnode.utils.errors import ChipnodeError, require_extra, translate_write_errors
from chipnode.utils.urls import RedactingFormatter, redact_urls_in_text

Commands = Mapping[str, Mapping[str, str]]
"""Command summaries, keyed by `--help` group title and then by command name."""


def run_app(commands: Commands, on_imported: Callable[[], object]) -> None:
    """Run the command named in `sys.argv`.

    Args:
        commands: The available commands.
        on_imported: Called after the command's module is imported and before the command runs.

    Raises:
        SystemExit: The status is 1 for a `ChipnodeError` or `OSError`, 2 for a usage error, and 128 plus the signal
            number for SIGINT or a broken pipe.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter("chipnode: %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("chipnode").setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app = make_app(commands)
    command = "".join(sys.argv[1:2])
    is_known = any(command in group for group in commands.values())
    try:
        if command in commands["Training"]:
            require_extra("train", f"`chipnode {command}`")
        # On small arrays, these libraries' thread pools add more overhead than speed, and busy-wait on a loaded host.
        for variable_name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):
            os.environ.setdefault(variable_name, "1")
        if is_known:
            import_module(f"chipnode.cli.commands.{command}")
        on_imported()
        try:
            app(sys.argv[1:], exit_on_error=False, print_error=False)
        finally:
            _flush_stdout()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except CycloptsError as error:
        _exit_with_error(f"{error} See `chipnode {command if is_known else 'COMMAND'} --help`.", status=2)
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except (ChipnodeError, OSError) as error:
        _exit_with_error(str(error))


def get_command_arguments(command: str) -> ArgumentCollection:
    """Import the command named `command` and return its cyclopts arguments."""
    return make_app({"Commands": {command: ""}})[command].assemble_argument_collection()


def parse_command_options(command: str, tokens: Sequence[str]) -> dict[str, Any]:
    """Convert and validate a command's options, without running it.

    Args:
        command: The command name.
        tokens: Its command-line arguments.

    Returns:
        The value of each parameter of the command's function, including defaults.

    Raises:
        CycloptsError: An option is invalid or missing.
    """
    app = make_app({"Site": {command: ""}})
    _, bound_arguments, _ = app.parse_args([command, *tokens], exit_on_error=False, print_error=False)
    bound_arguments.apply_defaults()
    return bound_arguments.arguments


def make_app(commands: Commands) -> App:
    """Return the cyclopts application for `commands`. It imports a command's module only when that is used."""
    app = App(
        name="chipnode",
        help="A streaming recognition node for radar and thermal image chips.",
        help_format="plaintext",
        config=[apply_config, _normalize_choice_case],
        default_parameter=Parameter(negative=()),
    )
    for title, summaries in commands.items():
        group = Group.create_ordered(title)
        for sort_key, (name, summary) in enumerate(summaries.items()):
            app.command(f"chipnode.cli.commands.{name}:{name}", help=summary, group=group, sort_key=sort_key)
    return app


def _normalize_choice_case(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Normalize the case of choice arguments, so that `--scale dB` matches the choice `db`."""
    for argument in arguments:
        choices = {choice.lower(): choice for choice in argument.get_choices() or ()}
        for index, token in enumerate(argument.tokens):
            if token.value.lower() in choices:
                argument.tokens[index] = token.evolve(value=choices[token.value.lower()])


def _flush_stdout() -> None:
    """Flush standard output. On failure, discard its buffer, or the interpreter would report it again at exit."""
    with translate_write_errors("standard output"):
        try:
            print(end="", flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def _exit_with_error(message: str, status: int = 1) -> None:
    print("chipnode: error:", *redact_urls_in_text(message).split(), file=sys.stderr)
    sys.exit(status)
