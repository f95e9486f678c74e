"""The command that simulates a busy server: load."""

from typing import Any

import click
from click import option

import simlab
from simlab.cli import options as o
from simlab.cli.output import print_facts, print_json, print_table, range_text, ranged_text, say

_ROWS = {
    "throughput_tok_s": ("tokens/s", ",.1f"),
    "speedup": ("speedup", ".2f"),
    "range": ("range", ""),
    "mean_ttft_ms": ("TTFT ms", ",.0f"),
    "mean_tpot_ms": ("TPOT ms", ",.1f"),
    "mean_latency_ms": ("latency ms", ",.0f"),
    "p99_latency_ms": ("p99 ms", ",.0f"),
    "marks": ("", ""),
}
_TIMES = {"ttft": "time to first token", "tpot": "time per token", "latency": "latency"}


def _targets(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, float]:
    try:
        return {name.strip(): float(value) for name, value in (text.split("=") for text in texts)}
    except ValueError:
        raise click.BadParameter("write a figure and its milliseconds, as in p99_latency_ms=4000.") from None


def _marks(row: dict[str, Any]) -> str:
    marks = [] if row["fidelity"] == "exact" else [row["fidelity"]]
    if row["pricing"] == "estimated":
        marks.append("estimated hardware")
    if row["overloaded"] or (row["baseline_overloaded"] and "highest_rate" not in row):
        marks.append("overloaded" if row["overloaded"] else "against overloaded plain decoding")
    return ", ".join(marks)


def _verdict(row: dict[str, Any]) -> str:
    """Say whether a setting pays at its load, with the figure and the range that show it."""
    load = f"{row['concurrency']} in flight" if row["concurrency"] else "all at once"
    load = f"{row['rate']:.3g} requests a second" if row["rate"] else load
    is_sure = not row["speedup_low"] <= 1 < row["speedup_high"]  # One run has no range.
    verdict = ("pays" if row["speedup"] > 1 else "does not pay") if is_sure else "may or may not pay"
    of = "throughput" if row["concurrency"] else "mean latency"
    plain = "plain decoding, which is overloaded" if row["baseline_overloaded"] else "plain decoding"
    overloaded = " The server cannot keep up with that." if row["overloaded"] else ""
    return f"{row['policy']} {verdict} with {load}: {ranged_text(row)} in {of}, over {plain}.{overloaded}"


def _print_one(row: dict[str, Any]) -> None:
    say(f"{_verdict(row)}\n")
    facts = {"server": f"{row['hardware']}, with at most {row['max_batch']} running"}
    if not row["concurrency"]:
        facts["capacity"] = f"{row['capacity_req_s']:.3g} requests a second" + (
            ": OVERLOADED" if row["overloaded"] else ""
        )
    facts["throughput"] = ranged_text(row, "throughput_tok_s", ",.1f", " tokens/s")
    for name, label in _TIMES.items():
        pattern = ",.2f" if row[f"mean_{name}_ms"] < 100 else ",.0f"
        figures = (f"{which} {ranged_text(row, f'{which}_{name}_ms', pattern, ' ms')}" for which in ("mean", "p99"))
        facts[label] = ", ".join(figures)
    facts["steps"] = f"{row['mean_batch_size']:.1f} requests in each, {row['tokens_per_round']:.2f} tokens a round"
    if row["cache_tokens"]:
        facts["cache"] = f"{row['cache_tokens']:,} tokens, {row['preemptions_per_request']:.2f} evictions a request"
    facts["fidelity"] = (
        row["fidelity"] + " rounds" + (", on estimated hardware" if row["pricing"] == "estimated" else "")
    )
    print_facts(facts)
    if row["seeds"] > 1:
        say(f"\nIn brackets: the range, over {row['seeds']} runs of {row['requests']:,} requests.")
    else:
        say(f"\nFrom one run of {row['requests']:,} requests.")


def _print_highest_rates(rows: list[dict[str, Any]], within: dict[str, float]) -> None:
    best = max(rows, key=lambda row: row["highest_rate"])
    rate = ranged_text(best, "highest_rate", ".3g", " requests a second")
    found = f"{best['policy']} serves most within the target: {rate}."
    say(f"{found if best['highest_rate'] else 'No setting meets the target at any rate.'}\n")
    columns = {"policy": ("policy", ""), "highest_rate": ("highest rate", ".3g"), "range": ("range", "")}
    columns["capacity_req_s"] = "capacity", ".3g"
    columns |= {"throughput_tok_s": _ROWS["throughput_tok_s"]} | {name: (name, ",.1f") for name in within}
    shown = (row | {"marks": _marks(row), "range": range_text(row, "highest_rate", ".3g")} for row in rows)
    print_table(shown, columns | {"marks": ("", "")})
    at_zero = "" if all(row["highest_rate"] for row in rows) else " At 0, even an idle server misses the target."
    say(f"\nRates are requests a second.{at_zero}")


def _print_sweep(rows: list[dict[str, Any]], ends: list[dict[str, Any]]) -> None:
    column, unit = ("concurrency", "in flight") if rows[0]["concurrency"] else ("rate", "requests a second")
    ordered = sorted(rows, key=lambda row: row[column] or 0)
    if len({row[column] for row in rows}) == 1:
        speculating = [row for row in rows if row["policy"] in {end["policy"] for end in ends}]
        say(_verdict(max(speculating or rows, key=lambda row: row["speedup"])))
    else:
        for end in ends:
            last, stop, crossing = (f"{end[key]:,.4g}" for key in ("pays_up_to", "stops_paying_at", "crossing"))
            heaviest = next(row for row in ordered[::-1] if row["policy"] == end["policy"])
            if "nan" not in (last, stop):
                say(f"{end['policy']} stops paying between {last} and {stop} {unit}, at about {float(crossing):.3g}.")
            elif last == "nan":
                say(f"{end['policy']} pays at none of these loads.")
            else:
                verdict = "still pays" if heaviest["speedup_low"] > 1 else "may still pay"
                say(f"{end['policy']} {verdict} at {last} {unit}: {ranged_text(heaviest)}.")
    say()
    columns = {column: (column, ",.4g"), "policy": ("policy", ""), **_ROWS}
    print_table((row | {"marks": _marks(row)} for row in ordered), columns)


@click.command()
@click.argument("trace")
@option(
    "--policy",
    "policies",
    multiple=True,
    required=True,
    metavar="GRID",
    help="The settings to simulate, such as static:k=3 or static:k=2/5. Repeatable.",
)
@o.group(o.one_profile, o.drafter, o.loads)
@option("--arrivals", metavar="FILE", help="A file with the time at which each request arrives, in place of --rate.")
@option(
    "--within",
    multiple=True,
    callback=_targets,
    metavar="FIGURE=MS",
    help="Find the highest rate that meets this target, such as p99_latency_ms=4000 or mean_ttft_ms=200. Repeatable.",
)
@option(
    "--requests",
    type=int,
    help="The requests in each run. By default there are 20 for each that can run at once, and at least 1,000.",
)
@option("--seeds", type=int, help="How many runs the intervals are taken over. By default 5, or 3 if they are long.")
@o.group(o.engine, o.context, o.shared("seed"), o.shared("verification"), o.shared("cache_reuse"), o.interpreted)
@option("--skip-unanswerable", is_flag=True, help="Leave out settings that cannot run, and say so.")
@option("--out", metavar="FILE.csv", help="Write a row for every setting and load.")
@o.plot("latency against throughput")
@o.as_json
def load(
    trace: str,
    policies: tuple[str, ...],
    within: dict[str, float],
    out: str | None,
    plot: str | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Predict a busy server's throughput and latency.

    This simulates a server that batches requests drawn from TRACE. Given several loads, it also says where speculation
    stops paying.

    \b
    Example:
      simlab load smollm2-1.7b-135m --policy static:k=3 --hardware a100-vllm-llama3.1-8b-eagle3 --rate 10
    """
    from simlab.policies.specs import parse_grid

    settings = parse_grid(policies)
    loads: dict[str, Any] = {key: arguments.pop(key) or None for key in ("concurrency", "rate", "arrivals")}
    if within and (plot or any(loads.values())):
        raise click.UsageError(
            "--within finds the rate itself. Leave out --concurrency, --rate, --arrivals and --plot."
        )
    if within:
        table = simlab.highest_rate(trace, settings, within=within, **arguments)
    else:
        table = simlab.sweep_load(trace, settings, **loads, **arguments)
    if out:
        simlab.write_csv(table, out)
    if plot:
        simlab.plots.write(simlab.plots.load_curves, table, plot)
    rows, notes = table.to_dict("records"), table.attrs["notes"]
    asked = [row for row in rows if row["policy"] == settings[0].spec]
    one = asked[0] if len(settings) == len(asked) == 1 and not within else None
    ends = [] if one or within else simlab.stops_paying(table).to_dict("records")
    if as_json:
        print_json((one or {"rows": rows} | ({} if within else {"stops_paying": ends})) | {"notes": notes})
    elif within:
        _print_highest_rates(rows, within)
    elif one:
        _print_one(one)
    else:
        _print_sweep(rows, ends)
    if not as_json and (written := " and ".join(filter(None, (out, plot)))):
        say(f"Wrote {written}.")
