"""Loads each command on demand, with a guard on the user's files."""

import contextlib
import sys
from collections import Counter, UserDict
from importlib import import_module
from typing import Any

import click

from simlab.cli.output import printing
from simlab.overview import JOBS

_OUTPUTS = ("out", "plot")  # These options name an output. One that may be a folder has DIR in its metavar.


def refuse_repeats(ctx: click.Context, args: list[str]) -> None:
    """Refuse an option that holds one value and is given several times, since click would keep only the last."""
    *_, given = ctx.command.make_parser(ctx).parse_args(list(args))
    for option, times in Counter(given).items():
        if times == 1 or not isinstance(option, click.Option) or option.multiple or option.count:
            continue
        if option.secondary_opts or not option.is_flag:
            names = "/".join(option.opts + option.secondary_opts)
            ctx.fail(f"{names} is given {times} times, but {ctx.info_name} takes one. Run it once for each.")


def guard_files(command: click.Command) -> click.Command:
    """Check the command's output files before it starts, and keep its messages out of them."""
    run = command.callback
    assert run is not None
    options = [option for option in command.params if option.name in _OUTPUTS]

    def callback(**arguments: Any) -> Any:
        from simlab.core.files import is_stdout, reserve

        given = {option: arguments[str(option.name)] for option in options if arguments[str(option.name)]}
        with contextlib.ExitStack() as stack:
            stack.enter_context(printing())
            reserve(*(name for option, name in given.items() if "DIR" not in (option.metavar or "")))
            if any(map(is_stdout, given.values())):
                if arguments.get("as_json"):
                    raise click.UsageError("--json needs standard output to itself. Give the output a file's name.")
                stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Messages stay out of the data.
            return run(**arguments)

    command.callback = callback
    return command


class Commands(UserDict[str, Any]):
    """The commands by name. Until one is asked for, only its module's name is held."""

    def __init__(self) -> None:
        super().__init__({name: module for commands in JOBS.values() for name, (module, _) in commands.items()})

    def __getitem__(self, name: str) -> click.Command:
        if isinstance(self.data[name], str):
            defined = vars(import_module(f"simlab.cli.{self.data[name]}")).values()
            self.data[name] = guard_files(next(c for c in defined if isinstance(c, click.Command) and c.name == name))
        return self.data[name]
