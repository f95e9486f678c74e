"""The commands that compare many settings: sweep, report and demo."""

import math
import shlex
from pathlib import Path
from typing import Any

import click
from click import option

import simlab
from simlab.cli import options as o
from simlab.cli.output import PREDICTED_AND_MEASURED, paragraph, print_facts, print_json, print_table, say, speedup_text
from simlab.cli.replay import verdict_text
from simlab.core.metrics import columns_of
from simlab.core.notes import Note, announce

_MOST_ROWS = 40  # If one trace and profile have more rows, each family's best stands for the family.
_MOST_CASES = 3  # With more, each case has one row of one table.
_SETTING = {"policy": ("policy", ""), "shown": ("speedup", ""), **columns_of("tokens_per_round")}
_COLUMNS = {
    **_SETTING,
    **columns_of("acceptance_rate"),
    "drafts": ("drafted\nmean/max", ">"),
    "accepts": ("accepted\nmean/max", ">"),
    **columns_of("passes_per_round", "drafter_share", "ms_per_token"),
}
_OPTIONAL = {"sequential_speedup": ("one\ndevice", ".2f")}
_CASES = {"trace": ("trace", ""), "machine": ("hardware", ""), "batch_size": ("batch", "d")}
_FRONTIER = {
    "acceptance": ("acceptance\nat k=1", ".1%"),
    "allowed": ("a pass may\ntake (ms)", ""),
    "policy": ("best at\ntoday's cost", ""),
    "shown": ("speedup", ""),
    **columns_of("tokens_per_round"),
}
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


def _records(rows: Any) -> list[dict[str, Any]]:
    return [row | {"shown": speedup_text(row)} for row in rows.to_dict("records")]


def _place(row: Any, table: Any) -> str:
    return f"on {row['machine']}" + (f", batch {row['batch_size']}" if table["batch_size"].max() > 1 else "")


def _say_flags(row: Any) -> None:
    """Print the flags that replay this row. A spec of the user's own policy or drafter would lack its file."""
    from simlab.drafters.specs import DRAFTERS, RECORDED, members_of
    from simlab.policies import BUILT_IN

    is_named = all(part.partition(":")[0] in (*DRAFTERS, RECORDED) for part in members_of(row["drafter"]))
    if row["speedup"] > 1 and row["policy"].partition(":")[0] in BUILT_IN and row.get("role") != "bound":
        say("To paste: " + shlex.join(["--policy", row["policy"], *["--drafter", row["drafter"]] * is_named]))


def _say_best(rows: Any, leader: Any, table: Any) -> None:
    """Print the verdict on one drafter, and its best setting of each role, the fastest first."""
    from simlab.simulation.sweeps.results import fastest_rows, surer_row

    say(f"{leader['trace']} {_place(leader, table)}: {verdict_text(leader)}.")
    best = {row["role"]: row for row in fastest_rows(rows, ["role"]).to_dict("records") if row["role"] != "bound"}
    for role, row in sorted(best.items(), key=lambda item: -item[1]["speedup"]):
        words = f"Best {role}: {row['policy']} {speedup_text(row, 'at ')}"
        if role != "static" and "static" in best:
            words += f", {row['speedup'] / best['static']['speedup'] - 1:+.1%} against the best static"
        say(words)
        if (surer := surer_row(rows[rows["role"] == role], row)) is not None:
            say(f"  Its lead rests on what is unsure. The surest is {surer['policy']} {speedup_text(surer, 'at ')}")
    _say_flags(leader)
    say()


def _print_settings(rows: Any, title: str) -> None:
    if len(rows) > _MOST_ROWS:
        title, rows = f"{title}The best of each family, among {len(rows):,} settings:", simlab.best(rows, "family")
    records = [
        row
        | {"drafts": f"{row['mean_drafted']:.1f}/{row['longest_drafted']}"}
        | {"accepts": f"{row['mean_accepted']:.1f}/{row['longest_accepted']}"}
        for row in _records(rows)
    ]
    if title:
        say(title.strip())
    print_table(records, _COLUMNS | {key: column for key, column in _OPTIONAL.items() if key in rows})


def _print_drafters(rows: Any, table: Any) -> None:
    """Print one contest's winner, and then a row for each drafter, as Spec-Bench does."""
    from simlab.simulation.sweeps.ranking import IN_GROUP

    ranked = simlab.rank_drafters(rows)
    first, second, *_ = records = _records(ranked.head(_MOST_ROWS))
    if first["is_best"]:
        say(f"The fastest drafter {_place(first, table)} is {first['drafter_name']}: {verdict_text(first)}.")
        unsure = ", and their ranges overlap" if second["speedup_high"] > first["speedup_low"] else ""
        say(f"Best: {first['policy']} {speedup_text(first, 'at ')}")
        say(f"That is {first['speedup'] / second['speedup'] - 1:+.1%} against {second['drafter_name']}{unsure}.")
        _say_flags(first)
    else:
        cause = "the oracle is only a bound" if (rows["role"] == "bound").all() else "they are priced at one cost"
        say(f"These drafters are not ranked {_place(first, table)}, as {cause}.")
    say()
    groups = {key: (key.removeprefix(IN_GROUP), ".2f") for key in ranked if key.startswith(IN_GROUP)}
    columns = {"drafter_name": ("drafter", ""), "policy": ("best policy", ""), **groups}
    columns |= columns_of("tokens_per_round") | {"shown": ("overall", "")}
    is_failfast = "win_over_ar" in ranked and (ranked["drafter"] == "block").any()
    print_table(records, columns | ({"win_over_ar": ("over\nbest AR", ".2f")} if is_failfast else {}))
    if len(ranked) > _MOST_ROWS:
        say(f"These are the fastest of {len(ranked):,} drafters. --out writes them all.")


def print_sweep(table: Any) -> None:
    """Print the answers, and then the tables that they come from."""
    from simlab.simulation.sweeps.ranking import leaders_of

    leaders, contests = leaders_of(table, ["contest"]), [rows for _, rows in table.groupby("contest")]
    compares = [rows["drafter_name"].nunique() > 1 for rows in contests]
    for row in simlab.break_even(table).itertuples() if table["batch_size"].nunique() > 1 else ():
        never = f"still pays at batch {table['batch_size'].max()}"
        ending = f"stops paying at batch {row.stops_paying_at:.0f}" if row.stops_paying_at > 0 else never
        if table["drafter"].nunique() <= _MOST_ROWS:
            drafter = f", {row.drafter}" if "drafter_family" in table else ""
            say(f"{row.trace} on {row.hardware}{drafter}: speculation {ending}.")
    if len(contests) > _MOST_CASES * (4 if any(compares) else 1):
        rows = leaders_of(table, ["contest", "drafter_name"])  # Drafters that are not ranked have a row each.
        rows = rows[rows["is_best"] | ~rows["contest"].isin(rows["contest"][rows["is_best"]])].sort_values("contest")
        ends = f"from {rows['speedup'].min():.2f}x to {rows['speedup'].max():.2f}x"
        say(f"Speculation pays in {(rows['speedup_low'] > 1).sum():,} of {len(rows):,} cases. The best run {ends}.\n")
        cases = _CASES | {"drafter_name": ("drafter", "")} if any(compares) else _CASES
        print_table(_records(rows), {key: at for key, at in cases.items() if rows[key].nunique() > 1} | _SETTING)
        return
    alone = [(rows, leaders[leaders.index.isin(rows.index)].iloc[0]) for rows, of in zip(contests, compares) if not of]
    for rows, leader in alone:
        _say_best(rows, leader, table)
    for place, rows in enumerate(rows for rows, has_rivals in zip(contests, compares) if has_rivals):
        if place:
            say()
        _print_drafters(rows, table)
    for place, (rows, leader) in enumerate(alone):
        if place or any(compares):
            say()
        _print_settings(rows, f"{leader['trace']} {_place(leader, table)}. " if len(contests) > 1 else "")


def _needed(*values: float, pattern: str) -> str:
    """Word a cost or an acceptance with its range, in which a NaN is an end that nothing reaches."""
    figure, *ends = ("none" if math.isnan(at) else format(at, pattern) for at in values)
    return figure if ends[0] == ends[1] else f"{figure} ({' to '.join(ends)})"


def _print_reach(found: Any) -> None:
    today, goal = found.today, f"{found.goal:g}x"
    by_cost, by_rate = (not math.isnan(need.value) for need in (found.draft_ms, found.acceptance))
    if today["speedup"] >= found.goal:
        say(f"{goal} is reached already. It holds as far as either of these:")
    elif by_cost or by_rate:
        say(f"{goal} takes {'either of these' if by_cost and by_rate else 'one thing'}:")
    else:
        together = "Together they can, as the table shows." if found.frontier["draft_ms"].notna().any() else ""
        say(f"Neither a cheaper drafter nor a higher acceptance reaches {goal} alone. {together or 'Nor do both.'}")
    cost = (
        f"a pass of at most {_needed(*found.draft_ms, pattern='.3g')} ms"
        if by_cost
        else "even a free drafter falls short"
    )
    rate = (
        f"at least {_needed(*found.acceptance, pattern='.1%')} at k=1, estimated"
        if by_rate
        else "even 100% falls short"
    )
    now = f"{today['policy']} {speedup_text(today, 'at ')}, with {today['draft_ms']:.3g} ms a pass"
    print_facts({"cost": cost, "acceptance": rate, "today": f"{now} and {today['acceptance']:.1%} accepted at k=1"})
    say()
    rows = found.frontier[
        found.frontier["draft_ms_high"].notna() | (found.frontier["acceptance"] >= today["acceptance"])
    ]
    ends = ("draft_ms", "draft_ms_low", "draft_ms_high")
    print_table(
        [row | {"allowed": _needed(*(row[end] for end in ends), pattern=".3g")} for row in _records(rows)],
        _FRONTIER,
    )


def _reach(goal: float, policies: Any, arguments: dict[str, Any]) -> Any:
    from simlab.simulation.pairing import each_trace

    for name in ("traces", "hardware", "draft_ms", "target_ms", "acceptance"):
        first, *others = (each_trace(arguments[name]) if name == "traces" else arguments[name]) or [None]
        if others:
            raise click.UsageError(f"With --reach, {o.flag_of(name)} takes one value. Run it once for each.")
        arguments[name] = first
    return simlab.reach(arguments.pop("traces"), goal, policies, **arguments)


def _grid(flag: str, help: str) -> o.Decorator:
    return o.numbers(float, flag, metavar="GRID", help=help)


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
@o.group(o.hardwares, o.schedule, o.engine, o.batch_sizes, o.pricing, o.interpreted, o.as_json)
@_grid("--draft-ms", "Milliseconds for one drafter pass, in place of the profile's, as in 2 or 1..6.")
@_grid("--target-ms", "The target's milliseconds a token. With --draft-ms, no profile is needed.")
@_grid("--verify-token-ms", "Suppose that each further token adds this much to the target's pass, on average.")
@_grid("--overhead-ms", "Suppose that each round has this overhead, in place of the profile's.")
@_grid("--acceptance", "Estimate the recorded drafter as if this share of its drafts were accepted at k=1.")
@option(
    "--reach",
    type=float,
    metavar="SPEEDUP",
    help="Find the drafter's cost, and the acceptance, that give this speedup. By default it tries fixed lengths.",
)
@option("--group", multiple=True, metavar="NAME", help="Replay only the requests of this group. Repeatable.")
@option(
    "--case",
    type=int,
    metavar="N",
    help="Start from case N of the report whose manifest.json is given.",
)
@_run_code
@option("--out", metavar="FILE.csv", help="Write a row for every setting.")
@o.plot("speedup against each parameter, or the frontier of --reach")
@option("--skip-unanswerable", is_flag=True, help="Leave out settings that a trace cannot answer.")
@option("--scheduler", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
def sweep(
    policy: tuple[str, ...],
    case: int | None,
    reach: float | None,
    out: str | None,
    plot: str | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Predict the speedups of many settings, and rank them.

    A grid gives a parameter or a cost a range (1..16), a range with a step (0.1..0.9..0.1), or a list (10/20/60).
    Traces of one target's outputs, or their folder, are ranked with each drafter at its own cost.

    \b
    Example:
      simlab sweep smollm2-1.7b-135m --policy static:k=1..8 --hardware cpu-llamacpp-smollm2-1.7b
    """
    found = None
    if case is None:
        if arguments.pop("run_code"):
            raise click.UsageError("--run-code goes with --case. A file that --policy or --drafter names always runs.")
        found = None if reach is None else _reach(reach, policy or None, arguments)
        table = found.frontier if found else simlab.sweep(policies=policy or None, progress=True, **arguments)
    elif reach is not None:
        raise click.UsageError("--reach takes a trace and its --hardware, and no --case.")
    else:
        manifest, *others = arguments.pop("traces")
        if others:
            raise click.UsageError("With --case, give one report's manifest.json, and no trace.")
        table = simlab.sweep_case(manifest, case, policy or None, progress=True, **o.given(arguments))
    if out:
        simlab.write_csv(table, out)
    if as_json:
        print_json(found.to_dict() if found else {"rows": table.to_dict("records"), "notes": table.attrs["notes"]})
    elif found:
        _print_reach(found)
    else:
        print_sweep(table)
    if plot and found:
        simlab.plots.write(simlab.plots.frontier, found, plot)
    elif plot:
        simlab.plots.save(simlab.plots.sweep_figure(table), plot)


def _print_answers(answers: list[Any]) -> None:
    from simlab.reporting.answers import needs_datasets

    if len(answers) > 1:
        rows = [answer.fields for answer in answers]
        names = ["machine", "target", *["dataset"] * needs_datasets(answers), "drafter"]
        varying = [name for name in names if len({row[name] for row in rows}) > 1]
        shared = "".join(f" The {name} is {rows[0][name]}." for name in names if name not in varying and rows[0][name])
        for row in rows:
            row["remark"] = ", ".join(filter(None, (row["standing"], "do not quote" * row["void"])))
        columns = {name: (name, "") for name in varying} | _BEST | {"remark": ("", "")}
        paragraph(f"Each case's best setting, scored on held-out prompts.{shared}")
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
