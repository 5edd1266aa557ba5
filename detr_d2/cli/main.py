"""The `detr-d2` program: picks a command, and turns a user's mistake into one message."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from detr_d2 import __version__
from detr_d2.errors import Interrupted, UserError, explaining_lack_of_memory

# Each is a module beside this one, with `add_arguments` and `run`. Its docstring is its summary.
_COMMANDS = "select pretrain train demo check convert predict explain report export anchors".split()
_INSTALL_COMMAND = "install-detectron2"


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="detr-d2", description="From photos and a few labels to a detector."
    )
    parser.add_argument("--version", action="version", version=__version__)
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands = {
        name: import_module(f"detr_d2.cli.{name.replace('-', '_')}")
        for name in (*_COMMANDS, _INSTALL_COMMAND)
    }
    for name, command in commands.items():
        summary = command.__doc__
        command.add_arguments(
            choices.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    if not words or words[0] not in commands:
        parser.parse_args(words or ["--help"])
    # Intermixed, so that a flag may follow the overrides.
    arguments = choices.choices[words[0]].parse_intermixed_args(words[1:])
    try:
        if words[0] != _INSTALL_COMMAND and find_spec("detectron2") is None:
            raise UserError(f"Detectron2 is not installed. Run `detr-d2 {_INSTALL_COMMAND}`.")
        with explaining_lack_of_memory("Use a smaller --size, or close other programs."):
            commands[words[0]].run(arguments)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except Interrupted as stop:
        sys.exit(stop.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
