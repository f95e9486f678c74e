"""report and demo."""

import textwrap
from pathlib import Path
from typing import Any

import click

import simlab
from simlab.cli import options as o
from simlab.cli.output import print_table, say
from simlab.cli.sweep import print_sweep

_MEASURED = {
    "setting": ("setting", ""),
    "predicted_speedup": ("predicted", ".2f"),
    "measured_speedup": ("measured", ".2f"),
    "noise": ("noise", ".1%"),
    "error": ("error", "+.1%"),
}


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="TRACE... | EXPERIMENT.toml | manifest.json")
@click.option("--out", required=True, metavar="DIR", help="The folder for its page, figures, tables and data.")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="GRID",
    help="A policy to compare; repeat it for more. A built-in name with no values gets its usual grid. "
    "By default, all that apply are compared.",
)
@click.option("--with-usual", is_flag=True, help="Compare your --policy with all the usual ones.")
@click.option("--show-request", metavar="ID", help="The request to draw round by round.")
@click.option("--show-policy", metavar="SPEC", help="The policy to draw it under; a method's name gives its best.")
@click.option(
    "--concurrency",
    multiple=True,
    callback=o.numbers(int),
    help="Draw load curves for these numbers of requests in flight, as in 1/4/16.",
)
@click.option("--rate", multiple=True, callback=o.numbers(float), help="Draw load curves for these requests a second.")
@click.option("--title", help="The heading of the page.")
@o.group(o.profiles, o.drafter, o.schedule, o.batch_size, o.pricing)
def report(sources: tuple[str, ...], out: str, **settings: Any) -> None:
    """Write a results section: a page, figures, tables and data.

    \b
    Example:
      simlab report smollm2-1.7b-135m-gguf --hardware cpu-llamacpp-native-smollm2-1.7b --out report
    """
    say(f"Wrote {simlab.report(sources, out, progress=True, **o.given(settings))}.")


@click.command()
@click.option("--out", default="out/demo", metavar="DIR", help="The folder for its page, pictures and tables.")
def demo(out: str) -> None:
    """See a prediction beside a real server's timings.

    It replays a bundled trace, so it needs no model.

    \b
    Example:
      simlab demo --out demo
    """
    table = simlab.demo(out)
    measured = table.attrs["measured"]
    say(f"{measured['caption']}\n")
    print_table(measured["rows"], _MEASURED)
    say("\n" + textwrap.fill(" ".join(measured["notes"]), 100))
    say(f"\nReplay needs no server, so it can try any setting. These are on all {table['requests'].iloc[0]} prompts:\n")
    print_sweep(table)
    say(f"\nThe pictures are {Path(out, 'measured.png')} and {Path(out, 'sweep.png')}.")
    say(f"The report is {Path(out, 'index.html')}.")
