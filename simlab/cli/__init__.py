"""The command line: a thin layer on the Python API. Commands import what they use, so that --help is instant."""

from typing import Any

import click

from simlab import __version__
from simlab.cli.commands import Commands, refuse_repeats
from simlab.cli.output import print_notes, printable
from simlab.core.errors import SimlabError, suggest
from simlab.core.notes import holding
from simlab.overview import JOBS, overview


class _Simlab(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.commands and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command '{args[0]}'. {suggest(args[0], self.commands)}")
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            refuse_repeats(click.Context(command, ctx, name), rest)
        return name, command, rest

    def get_help(self, ctx: click.Context) -> str:
        listed = {name for names in JOBS.values() for name in names}
        added = [name for name in self.commands if name not in listed]  # A program may extend this group.
        return overview({name: self.commands[name].get_short_help_str(99) for name in added})

    def invoke(self, ctx: click.Context) -> Any:
        from simlab.core.files import guarded

        try:
            # The guard begins before the options are parsed, since some of them read a file.
            with holding(print_notes), guarded():
                return super().invoke(ctx)
        except SimlabError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(
    cls=_Simlab,
    commands=Commands(),
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(__version__, prog_name="simlab")
def cli() -> None:
    """Find what speedup speculative decoding would give you, and with which settings."""
