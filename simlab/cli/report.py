"""report and demo."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import simlab
from simlab.cli import options as o
from simlab.cli.output import say
from simlab.cli.sweep import print_sweep


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="TRACE... | EXPERIMENT.toml | manifest.json")
@click.option("--out", required=True, metavar="DIR")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="GRID",
    help="Repeatable. A built-in policy named with no values gets its usual grid. By default, all that apply.",
)
@click.option("--with-usual", is_flag=True, help="Compare your --policy with all the usual ones.")
@click.option("--show-request", metavar="ID", help="The request to draw round by round.")
@click.option("--show-policy", metavar="SPEC", help="The policy to draw it under; a method's name gives its best.")
@click.option("--concurrency", multiple=True, callback=o.numbers(int), help="Draw load curves, as in 1/4/16.")
@click.option("--rate", multiple=True, callback=o.numbers(float), help="Likewise, in requests a second.")
@click.option("--title")
@o.group(o.profiles, o.drafter, o.schedule, o.batch_size, o.pricing)
@click.pass_context
def report(ctx: click.Context, sources: tuple[str, ...], out: str, **settings: Any) -> None:
    """Write a results section: a page, figures, tables and data."""
    given = {key: value for key, value in settings.items() if ctx.get_parameter_source(key) != ParameterSource.DEFAULT}
    say(f"Wrote {simlab.report(sources, out, progress=True, **given)}.")


@click.command()
@click.option("--out", default="out/demo", metavar="DIR")
def demo(out: str) -> None:
    """Sweep and report on a bundled trace. It needs no model."""
    click.echo("The first run compiles the policies, which takes about half a minute.", err=True)
    print_sweep(simlab.demo(out))
    say(f"\nThe sweep is drawn in {Path(out, 'sweep.png')}. The full report is {Path(out, 'index.html')}.")
