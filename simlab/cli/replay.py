"""The commands that run one policy on a trace, or describe policies: replay, show, tokens, fit and policies."""

from typing import Any

import click
from click import option

import simlab
from simlab.cli import options as o
from simlab.cli.output import print_facts, print_json, print_spans, print_table, say, speedup_text
from simlab.core.errors import number_of
from simlab.core.metrics import measure

_SHARES = {
    "drafter": ("drafter", ""),
    "round_share": ("rounds", ".1%"),
    "token_share": ("tokens", ".1%"),
    "time_share": ("time", ".1%"),
    "drafted": ("drafted", ",d"),
    "acceptance_rate": ("accepted", ".0%"),
}
_WINS = {
    "id": ("request", ""),
    "speedup": ("speedup", ".2f"),
    "ar_speedup": ("best AR", ".2f"),
    "win_over_ar": ("win", ".2f"),
}


def verdict_text(row: Any) -> str:
    """Say whether a setting beats plain decoding across its whole range."""
    from simlab.simulation.choice import verdict_words

    if row.get("role") == "bound":
        return "the oracle is a bound, which no policy can run"
    return f"speculation {verdict_words(row)}"


def _facts(row: dict[str, Any], with_prefill: bool) -> dict[str, str]:
    """Word a replay's summary, a line for each fact."""
    requests, plain_ms = number_of(row["requests"], "request"), measure("baseline_ms_per_token", row)
    facts = {
        "speedup": f"{speedup_text(row)} pooled, {row['mean_speedup']:.2f}x as the mean of {requests}",
        "fidelity": f"{row['fidelity']} rounds, {row['pricing']} pricing",
        "tokens": f"{row['tokens']:,} in {row['rounds']:,} rounds, {row['tokens_per_round']:.2f} a round",
        "acceptance rate": f"{row['acceptance_rate']:.1%} ({row['accepted']:,} of {row['drafted']:,})",
        "drafted length": f"mean {row['mean_drafted']:.2f}, longest {row['longest_drafted']}",
        "accepted length": f"mean {row['mean_accepted']:.2f}, longest {row['longest_accepted']}",
        "drafter": f"{row['passes_per_round']:.2f} passes a round, {row['drafter_share']:.0%} of the time",
        "time per token": f"{row['ms_per_token']:.2f} ms, against {plain_ms:.2f} ms plain",
    }
    if row["prefill_ms"]:
        facts["prefill"] = f"{row['prefill_ms']:,.0f} ms, {'counted' if with_prefill else 'not counted'} above"
    if "sequential_speedup" in row:
        for device in ("target", "drafter"):
            busy_ms, idle_ms = row[f"{device}_busy_ms"], row[f"{device}_idle_ms"]
            facts[f"{device}'s device"] = f"busy {busy_ms:,.0f} ms, idle {idle_ms:,.0f} ms"
        facts["sequential"] = f"{row['sequential_speedup']:.2f}x on one device"
    if "win_over_ar" in row:
        facts["win over AR"] = (
            f"{row['win_over_ar']:.2f} times {row['ar_policy']}, which gives {row['ar_speedup']:.2f}x"
        )
    return facts


@click.command()
@click.argument("trace", nargs=-1, required=True)
@option(
    "--policy",
    required=True,
    metavar="SPEC",
    help="When to stop drafting, such as static:k=5. `simlab policies` lists the choices.",
)
@o.group(o.one_profile, o.drafter, o.schedule, o.engine, o.batch_size, o.pricing, o.interpreted, o.as_json)
@o.shared("acceptance")
@option("--rounds", is_flag=True, help="Also list every round.")
@option("--tokens", is_flag=True, help="List every round with its proposed and target token ids.")
@option(
    "--ar-trace",
    metavar="TRACE",
    help="Compare each request with the best fixed length of the draft model in this trace.",
)
@o.plot("one request round by round")
@option("--request", metavar="ID", help="The request that --plot draws. By default it is a typical one.")
def replay(as_json: bool, rounds: bool, tokens: bool, plot: str | None, request: str | None, **arguments: Any) -> None:
    """Predict the speedup of one policy.

    This works out the rounds that the policy would run on TRACE, and prices them on a hardware profile. TRACE is a
    file, or a name that `simlab info` lists. A policy that picks its drafters takes several, or their folder.

    \b
    Example:
      simlab replay smollm2-1.7b-135m --policy static:k=4 --hardware cpu-llamacpp-smollm2-1.7b
    """
    if request is not None and not plot:
        raise click.UsageError("--request chooses what --plot draws. Give --plot too, or use `simlab show`.")
    if not arguments["hardware"]:  # The command answers with a speedup, so it is refused here if times are missing.
        simlab.load_profile(draft_ms=arguments["draft_ms"], target_ms=arguments["target_ms"])
    result = simlab.replay(**arguments)
    if plot:
        drawn = result.rounds_of(result.typical_request if request is None else request, tokens=False)
        simlab.plots.write(simlab.plots.by_round, drawn.assign(fidelity=result.summary["fidelity"]), plot)
    if as_json:
        print_json(result.to_dict(rounds, tokens))
        return
    say(f"{result.summary['policy']} on {result.summary['hardware']}: {verdict_text(result.summary)}.")
    print_facts(_facts(result.summary, arguments["with_prefill"]))
    if result.shares is not None:
        say()
        print_table(result.shares.to_dict("records"), _SHARES)
    if "win_over_ar" in result.summary:
        say()
        print_table(result.requests.to_dict("records"), _WINS)
    if rounds or tokens:
        table = result.rounds_of(tokens=tokens)
        table = table.assign(**{name: table[name].map(str) for name in ("draft", "target") if name in table})
        say("\n" + table.to_string(index=False))


@click.command()
@click.argument("trace")
@option(
    "--policy",
    multiple=True,
    default=["static:k=5"],
    metavar="SPEC",
    help="When to stop drafting. Repeat it to compare policies.",
)
@option("--request", "--id", metavar="ID", help="The request to print. By default it is the first.")
@o.group(o.one_profile, o.drafter, o.schedule, o.shared("seed"))
def show(trace: str, policy: tuple[str, ...], **arguments: Any) -> None:
    """Print a request's text, with what was accepted and rejected.

    \b
    Example:
      simlab show smollm2-1.7b-135m --policy static:k=4 --policy confidence
    """
    opened = simlab.load_trace(trace)
    for spec, spans in [(spec, simlab.trajectory(opened, spec, **arguments)) for spec in policy]:
        say(spec)
        print_spans(spans)
        say()


@click.command()
@click.argument("trace")
@option("--policy", metavar="SPEC", help="The policy whose drafts are listed. By default it drafts 16 tokens.")
@o.out("FILE.csv", "The table to write, as CSV or, if the name ends in .parquet, as Parquet.")
@o.group(o.one_profile, o.drafter, o.shared("seed"))
def tokens(out: str, **arguments: Any) -> None:
    """Write a table of every drafted token and what became of it.

    Each row has what a policy can see of the token, such as its confidence, and whether it was accepted.

    \b
    Example:
      simlab tokens smollm2-1.7b-135m --out tokens.csv
    """
    from simlab.core.files import atomic

    table = simlab.drafted_tokens(**arguments)
    if out.lower().endswith(".parquet"):
        with atomic(out) as scratch:
            table.to_parquet(scratch)
    else:
        simlab.write_csv(table, out)
    say(f"Wrote {out}: {len(table):,} drafted tokens, of which {table['accepted'].sum():,} were accepted.")


@click.command()
@click.argument("trace")
@option("--policy", required=True, metavar="SPEC", help="A policy that learns from data, such as disco.")
@o.group(o.drafter, o.shared("seed"), o.as_json)
def fit(as_json: bool, **arguments: Any) -> None:
    """Fit a policy's parameters to a trace.

    This prints the policy with its fitted values, in the form that --policy takes.

    \b
    Example:
      simlab fit smollm2-1.7b-135m --policy disco
    """
    from simlab.simulation.sweeps.folds import fitted_spec

    spec = fitted_spec(simlab.fit(**arguments), arguments["policy"])
    if as_json:
        print_json({"policy": spec})
    else:
        say(spec)


@click.command()
@o.as_json
def policies(as_json: bool) -> None:
    """List the built-in policies, with their rules and parameters.

    \b
    Example:
      simlab policies
    """
    from simlab.policies import BUILT_IN

    def described(name: str, cls: Any) -> dict[str, Any]:
        parameters = {key: {"default": field.default, "help": field.help} for key, field in cls.parameters().items()}
        return {"name": name, "spec": cls().spec, "rule": cls.__doc__, "source": cls.source, "parameters": parameters}

    if as_json:
        print_json({"policies": [described(name, cls) for name, cls in BUILT_IN.items()]})
        return
    for cls in BUILT_IN.values():
        parameters = "".join(f"\n    {key}: {field.help}" for key, field in cls.parameters().items())
        say(f"{cls().spec}\n  {cls.__doc__}\n  Source: {cls.source}{parameters}\n")
    say("Your own: --policy my.py:Name:key=value (docs/policies.md)")
