"""The commands that compare many settings: sweep, report and demo."""

from pathlib import Path
from typing import Any

import click
from click import option

import simlab
from simlab.cli import options as o
from simlab.cli.output import PREDICTED_AND_MEASURED, paragraph, print_json, print_table, say, speedup_text
from simlab.core.metrics import columns_of
from simlab.core.notes import Note, announce

_MOST_ROWS = 40  # If one trace and profile have more rows, each family's best stands for the family.
_COLUMNS = {
    "policy": ("policy", ""),
    "shown": ("speedup", ""),
    **columns_of("acceptance_rate"),
    "drafts": ("drafted\nmean/max", ">"),
    "accepts": ("accepted\nmean/max", ">"),
    **columns_of("passes_per_round", "drafter_share", "ms_per_token"),
}
_TOKENS = columns_of("tokens_per_round")
_OPTIONAL = {"sequential_speedup": ("one\ndevice", ".2f"), "win_over_ar": ("over\nbest AR", ".2f")}
_MOST_DRAFTERS = 4  # Up to this many drafters get a table each.
_MEASURED = {
    "setting": ("setting", ""),
    **PREDICTED_AND_MEASURED,
    "noise": ("noise", ".1%"),
    "error": ("error", "+.1%"),
}
_BEST = {"policy": ("setting", ""), "shown": ("speedup (range)", "")}
_MOST_POLICIES, _MOST_NOTES = 5, 3  # The report's page has the rest.
_run_code = option(
    "--run-code",
    is_flag=True,
    help="Run the Python files of policies and drafters that a manifest or an experiment file names.",
)


def _print_rows(rows: Any) -> None:
    records = [
        row
        | {"shown": speedup_text(row), "drafts": f"{row['mean_drafted']:.1f}/{row['longest_drafted']}"}
        | {"accepts": f"{row['mean_accepted']:.1f}/{row['longest_accepted']}"}
        for row in rows.to_dict("records")
    ]
    columns = _COLUMNS | (_TOKENS if (rows["role"] == "tree").any() else {})  # Trees are compared by that.
    print_table(records, columns | {key: column for key, column in _OPTIONAL.items() if key in rows})


def _print_drafters(leaders: Any) -> None:
    ranked = leaders.sort_values("speedup", ascending=False, kind="stable")
    ranked = ranked[(ranked["role"] != "bound") | (ranked["role"] == "bound").all()].drop_duplicates("drafter")
    records = [row | {"shown": speedup_text(row)} for row in ranked.head(_MOST_ROWS).to_dict("records")]
    kept = {key: _COLUMNS[key] for key in ("policy", "shown", "acceptance_rate")}
    print_table(records, {"drafter": ("drafter", "")} | kept | _TOKENS)
    if len(ranked) > _MOST_ROWS:
        say(f"These are the fastest of {len(ranked):,} drafters. --out writes them all.")


def print_sweep(table: Any) -> None:
    from simlab.simulation.sweeps.results import CASE, surer_row

    def title(row: Any) -> str:
        batch = f", batch {row['batch_size']}" if table["batch_size"].max() > 1 else ""
        drafter = f", {row['drafter']}" if compares and "drafter" in row else ""
        return f"{row['trace']} on {row['hardware']}{batch}{drafter}"

    leaders, compares = simlab.best(table, "family"), "drafter_family" in table
    has_many = compares and table["drafter"].nunique() > _MOST_DRAFTERS
    if len(table[CASE].drop_duplicates()) <= 12 and not has_many:
        for _, rows in table.groupby(CASE, sort=False):
            few = len(rows) <= _MOST_ROWS
            say(title(rows.iloc[0]) + ("" if few else f": the best of each family, among {len(rows):,} settings"))
            _print_rows(rows if few else leaders[leaders.index.isin(rows.index)])
            say()
    if table["batch_size"].nunique() > 1:
        for row in simlab.break_even(table).itertuples():
            never = f"still pays at batch {table['batch_size'].max()}"
            ending = f"stops paying at batch {row.stops_paying_at:.0f}" if row.stops_paying_at > 0 else never
            drafter = f", {row.drafter}" if compares else ""
            say(f"{row.trace} on {row.hardware}{drafter}: speculation {ending}.")
    for _, rows in leaders.groupby(CASE[:-1], sort=False) if compares else ():
        say(title(rows.iloc[0].drop("drafter")) + ": each drafter under its best policy")
        _print_drafters(rows)
        say()
    if has_many or (compares and table["role"].nunique() == 1):
        return
    cases = simlab.best(leaders).groupby(CASE, sort=False)
    for _, rows in cases:
        best, several = {row["role"]: row for row in rows.to_dict("records")}, len(cases) > 1
        if several:
            say(title(rows.iloc[0]))
        for role in (role for role in ("static", "dynamic", "tree") if role in best):
            row, words = best[role], ""
            if role != "static" and "static" in best:
                words += f", {row['speedup'] / best['static']['speedup'] - 1:+.1%} against the best static"
            if row.get("win_over_ar", 0) > 0:
                words += f", {row['win_over_ar']:.2f} times the best AR drafter"
            if row["speedup"] < 1:
                words += ", slower than plain decoding"
            say(f"{'  ' if several else ''}Best {role}: {row['policy']} {speedup_text(row, 'at ')}{words}")
            rivals = table[(table[CASE] == rows.iloc[0][CASE]).all(axis=1) & (table["role"] == role)]
            if (surer := surer_row(rivals, row)) is not None:
                say(f"  Its lead rests on what is unsure. The surest is {surer['policy']} {speedup_text(surer, 'at ')}")


@click.command()
@click.argument("traces", nargs=-1, required=True)
@option(
    "--policy",
    multiple=True,
    metavar="GRID",
    help="The settings to try, such as static:k=1..16. Repeatable. By default all the usual ones are tried.",
)
@option(
    "--drafter",
    multiple=True,
    metavar="GRID",
    help="The drafters to try, such as ngram-simple:n=2..6. The trace's own is called recorded. Repeatable.",
)
@o.group(o.profiles, o.schedule, o.engine, o.batch_sizes, o.pricing, o.interpreted, o.as_json)
@option(
    "--verify-token-ms",
    type=float,
    help="Suppose that each further token adds this much to the target's pass, on average.",
)
@option("--overhead-ms", type=float, help="Suppose that each round has this overhead, in place of the profile's.")
@option("--group", multiple=True, metavar="NAME", help="Replay only the requests of this group. Repeatable.")
@option(
    "--case",
    type=int,
    metavar="N",
    help="Start from case N of the report whose manifest.json is given.",
)
@_run_code
@option("--out", metavar="FILE.csv", help="Write a row for every setting.")
@o.plot("speedup against each parameter")
@option("--skip-unanswerable", is_flag=True, help="Leave out settings that a trace cannot answer.")
@option("--scheduler", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
def sweep(
    policy: tuple[str, ...], case: int | None, out: str | None, plot: str | None, as_json: bool, **arguments: Any
) -> None:
    """Predict the speedups of many settings, and rank them.

    A grid gives a parameter a range (1..16), a range with a step (0.1..0.9..0.1), or a list (10/20/60).

    \b
    Example:
      simlab sweep smollm2-1.7b-135m --policy static:k=1..8 --hardware cpu-llamacpp-smollm2-1.7b
    """
    if case is None:
        if arguments.pop("run_code"):
            raise click.UsageError("--run-code goes with --case. A file that --policy or --drafter names always runs.")
        table = simlab.sweep(policies=policy or None, progress=True, **arguments)
    else:
        manifest, *others = arguments.pop("traces")
        if others:
            raise click.UsageError("With --case, give one report's manifest.json, and no trace.")
        table = simlab.sweep_case(manifest, case, policy or None, progress=True, **o.given(arguments))
    if out:
        simlab.write_csv(table, out)
    if as_json:
        print_json({"rows": table.to_dict("records"), "notes": table.attrs["notes"]})
    else:
        print_sweep(table)
    if plot:
        simlab.plots.save(simlab.plots.sweep_figure(table), plot)


def _print_answers(answers: list[Any]) -> None:
    if len(answers) > 1:
        rows = [answer.fields for answer in answers]
        names = ["machine", "target", *["dataset"] * (len({row["dataset"] for row in rows}) > 1), "drafter"]
        columns = {name: (name, "") for name in names} | _BEST | {"standing": ("", "")}
        say("The best setting of each case, scored on held-out prompts:\n")
    else:
        comparison = answers[0].best.case.comparison
        ranked = comparison.methods.query("role != 'bound'").sort_values(["is_best", "speedup"], ascending=False)
        ranked = ranked[ranked.index.isin(ranked.index[:_MOST_POLICIES]) | (ranked["role"] == "static")]
        rows, columns = ranked.assign(pricing=comparison.profile.pricing).to_dict("records"), _BEST
        paragraph(" ".join([answers[0].finding, *answers[0].details]))
        say()
    print_table([row | {"shown": speedup_text(row)} for row in rows], columns)


def _main_notes(written: Any) -> list[Note]:
    """Return the gravest note of each of a few kinds. Those on a usual policy that did not win are left to the page."""
    bests = [answer.best for answer in written.answers]
    losers = {"oracle", *(name for best in bests for name in best.case.comparison.usual)} - {b.family for b in bests}
    notes = sorted(written.notes, key=lambda note: (note.severity != "void", note.severity == "info"))
    kinds: dict[str, Note] = {}
    for note in notes:
        if note.subject not in losers:
            kinds.setdefault(note.code, note)
    return list(kinds.values())[:_MOST_NOTES]


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="TRACE... | EXPERIMENT.toml | manifest.json")
@o.out("DIR", "The folder for its page, figures, tables and data.")
@option(
    "--policy",
    "policies",
    multiple=True,
    metavar="GRID",
    help="A policy to compare; repeat it for more. A built-in name with no values gets its usual grid. "
    "By default, all that apply are compared.",
)
@option("--with-usual", is_flag=True, help="Compare your --policy with all the usual ones.")
@option("--show-request", metavar="ID", help="The request to draw round by round.")
@option("--show-policy", metavar="SPEC", help="The policy to draw it under; a policy family's name gives its best.")
@o.numbers(int, "--concurrency", help="Draw load curves for these numbers of requests in flight, as in 1/4/16.")
@o.numbers(float, "--rate", help="Draw load curves for these requests a second.")
@option(
    "--full",
    is_flag=True,
    help="Draw every figure, at both widths and as PNG, and replay every usual setting on a long trace too.",
)
@option("--title", help="The heading of the page.")
@_run_code
@o.group(o.profiles, o.drafter, o.schedule, o.engine, o.batch_size, o.pricing)
def report(sources: tuple[str, ...], out: str, run_code: bool, **settings: Any) -> None:
    """Write a results section: a page, figures, tables and data.

    \b
    Example:
      simlab report smollm2-1.7b-135m-gguf --hardware cpu-llamacpp-native-smollm2-1.7b --out report
    """
    from simlab.reporting.build import report_of

    written = report_of(sources, out, o.given(settings), run_code, progress=True)
    _print_answers(written.answers)
    shown = _main_notes(written)
    say(f"\nWrote {written.page}{', which has every caveat' if {*written.notes} - {*shown} else ''}.")
    announce(shown)


@click.command()
@option("--out", default="out/demo", metavar="DIR", help="The folder for its page, pictures and tables.")
def demo(out: str) -> None:
    """See a prediction beside a real server's timings.

    It replays a bundled trace, so it needs no model.

    \b
    Example:
      simlab demo --out demo
    """
    table = simlab.demo(out)
    measured = table.attrs["measured"]
    paragraph(table.attrs["answer"])
    say(f"\n  {measured['flags']}\n" if measured["flags"] else "")
    paragraph(measured["finding"])
    say()
    print_table(measured["rows"], _MEASURED)
    say()
    paragraph(" ".join(measured["notes"]))
    say(f"\nThe report is {Path(out, 'index.html')}. The pictures are measured.png and sweep.png, beside it.")
