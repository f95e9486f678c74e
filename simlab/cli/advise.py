"""The commands that choose settings: recommend, tune and advise."""

from typing import Any

import click
from click import option

import simlab
from simlab.cli import options as o
from simlab.cli.output import PREDICTED_AND_MEASURED, paragraph, print_json, print_table, range_text, say
from simlab.core.errors import number_of

_EVERY_LENGTH = 16  # Past this, the table keeps every eighth length, and those that ran or are advised.
_MOST_CASES = 12  # Past this, only a row is printed for each case.
_TOKENS = {"k": ("k", "d"), "tokens_per_round": ("tokens a round", ".2f")}
_TIMES = {"round_ms": ("round ms", ".1f"), "plain_steps": ("in plain steps", ".2f")}
_SPEED = {"speedup": ("speedup (estimated)", ".2f"), "range": ("range", ""), "ran": ("", "")}
_BY_LOAD = {
    "concurrency": ("concurrency", "d"),
    "rate": ("rate", ".4g"),
    "speedup": ("speedup", ".2f"),
    "marks": ("", ""),
    "best_policy": ("best here", ""),
    "best_speedup": ("its speedup", ".2f"),
    "schedule_speedup_at_best": ("schedule, at best", ".2f"),
}
_BY_DRAFTER = {
    "drafter": ("drafter", ""),
    "policy": ("its best", ""),
    "speedup": ("speedup", ".2f"),
    "speedup_with_prefill": ("with prefill", ".2f"),
    "verdict": ("verdict", ""),
}
_TIMED = {
    "kind": ("setting", ""),
    **PREDICTED_AND_MEASURED,
    "noise": ("noise", ".1%"),
    "tok_s": ("tokens/s", ".1f"),
    "expected_speedup": ("all prompts", ".2f"),
}


def _print_conclusion(advice: dict[str, Any]) -> None:
    """Print the verdict with its figure, and then the flags to paste."""
    paragraph(advice["reason"] or "No speedup is known, so no length is advised.")
    if advice["settings"] and (advice["best_k"], advice["verdict"]) != (0, "open"):
        say(advice["settings"])


def _print_next_run(advice: dict[str, Any]) -> None:
    if trial := advice["next_run"]:
        say()
        case = f", for {trial['case']}" if trial.get("case") else ""
        paragraph(f"Run next{case}: {trial['reason']}")
        say(advice["next_step"] or trial["settings"] or f"# k={trial['k']}")
    elif advice["next_step"]:
        say(f"\nTo close the verdict:\n{advice['next_step']}")


def _print_lengths(advice: dict[str, Any]) -> None:
    known = [row for row in advice["predictions"] if row["tokens_per_round"] or row["speedup"]]
    columns = _TOKENS | ({"ran": ("", "")} if advice["best_k"] is None else _TIMES | _SPEED)
    columns = {name: form for name, form in columns.items() if any(row.get(name, "") is not None for row in known)}
    rows = [
        row | {"ran": "ran" * row["measured"]}
        for row in known
        if row["k"] <= _EVERY_LENGTH or row["k"] % 8 == 0 or row["measured"] or row["k"] == advice["best_k"]
    ]
    if rows:
        print_table(rows, columns)


def _print_case(advice: dict[str, Any], runs: list[Any]) -> None:
    """Print the figures behind one case's advice."""
    by_setting: dict[str, list[dict[str, Any]]] = {}
    for row in advice["by_setting"]:
        by_setting.setdefault(row["setting"], []).extend([row] if row["speedup"] else [])
    say(f"\nFor {advice['predicted_setting'] or 'a fixed length'}:" if len(by_setting) > 1 else "")
    _print_lengths(advice)
    best = [max(rows, key=lambda row: row["speedup"]) for rows in by_setting.values() if rows]
    if len(best) > 1:
        say("\nThe best length for each setting:")
        rows = [row | {"setting": row["setting"] or "fixed length", "ran": "ran" * row["measured"]} for row in best]
        print_table(rows, {"setting": ("setting", ""), "k": ("k", "d")} | _SPEED)
    say("\n" + "\n".join(map(str, runs)))
    for line in advice["why"]:
        paragraph(line, "  - ")


def _print_cases(cases: list[Any]) -> None:
    from simlab.advice.sorting import case_name

    rows = [case.to_dict() | {"name": case_name(case.group, case.concurrency) or "no group"} for case in cases]
    columns = {"name": ("case", ""), "best_k": ("its best k", "d"), "speedup": ("speedup there", ".2f")}
    say()
    print_table(rows, columns | {"single_setting_speedup": ("with the one setting", ".2f")})
    if len(rows) > _MOST_CASES:
        say(f"\nThere are {len(rows)} cases. --json has the curve and the flags of each.")
        return
    for row, case in zip(rows, cases):
        say(f"\n== {row['name']} ==")
        _print_conclusion(row)
        _print_case(row, case.runs)


@click.command()
@click.argument("logs", nargs=-1, metavar="[LOG_OR_TABLE]...")
@option(
    "--baseline",
    metavar="LOG",
    multiple=True,
    help="A log of the same server with no speculation. Give one for each load.",
)
@option(
    "--baseline-tok-s", type=float, help="In place of --baseline: one request's tokens a second with no speculation."
)
@option("--engine", metavar=o.ALL_ENGINE_NAMES, help="The engine to print settings for. By default it is the log's.")
@option(
    "--method",
    metavar="NAME",
    help="The drafter, where the log does not say: draft_model, mtp, eagle3, eagle, dflash, dspark, ngram, suffix, "
    "ngram-mod and the like, or a stack such as ngram-mod+mtp.",
)
@option("--k", "--n-max", type=int, help="The run's draft length, where no log shows it.")
@option("--p-min", type=float, help="The run's p-min, the confidence below which llama.cpp stops a draft.")
@option("--concurrency", type=int, help="The run's requests in flight, where no log shows them.")
@option("--tok-s", type=float, help="The run's tokens a second for one request, where no log shows them.")
@option("--ms-per-token", type=float, help="In place of --tok-s: the run's milliseconds a token.")
@option(
    "--acceptance-rate",
    "--acceptance",
    type=o.share,
    metavar="SHARE",
    help="With no log: accepted over drafted tokens at --k, which is then 1 unless given, as 0.7 or 70%.",
)
@option(
    "--tokens-per-round",
    type=float,
    help="In place of --acceptance-rate: the acceptance length, counting the target's own token.",
)
@o.column("tok_s=Speed", "k, tok_s, throughput, ms_per_token, latency, acceptance_rate, baseline, condition")
@option("--max-k", default=10, help="The longest draft to predict.")
@o.plot("the curve and the measured points")
@o.group(o.one_profile, o.drafter_model, o.as_json)
def advise(as_json: bool, plot: str | None, baseline: tuple[str, ...], **arguments: Any) -> None:
    """Choose a draft length from an engine's log or a table of runs.

    Give the log of a run with speculation in vLLM, SGLang or llama.cpp, or a table of your timings. With neither, give
    the run's figures as options. The speedups are estimates, and each comes with a range. To pipe a log in, name it as
    /dev/stdin.

    \b
    Examples:
      simlab advise run.log --baseline plain.log
      simlab advise --k 3 --tok-s 63 --acceptance-rate 0.56 --baseline-tok-s 42 --method mtp
    """
    from simlab.core.columns import CORRECTING, describe

    advice = simlab.advise(baseline=baseline or None, **arguments)
    if plot:
        simlab.plots.write(simlab.plots.advised, advice.by_setting, plot)
    facts = advice.to_dict()
    if as_json:
        print_json(facts)
        return
    if advice.cases:
        say("== One setting for all ==")
    _print_conclusion(facts)
    if advice.verdict == "open":  # The commands that would close it are what there is to paste.
        _print_next_run(facts)
    if advice.cases:
        _print_cases(advice.cases)
    else:
        _print_case(facts, advice.runs)
    if advice.verdict != "open":
        _print_next_run(facts)
    for sentence in describe(advice.columns):
        say()
        paragraph(sentence + CORRECTING)


@click.command()
@click.argument("trace")
@option("--engine", required=True, metavar=o.ENGINE_NAMES, help="The engine that is to run the setting.")
@option(
    "--drafter",
    multiple=True,
    metavar="SPEC",
    help="Another drafter, such as lookup or ngram-mod+recorded. The trace's own is called recorded. Repeatable.",
)
@o.group(o.one_profile, o.drafter_model, o.batch_sizes, o.loads, o.pricing, o.as_json)
@o.method("where the trace does not say")
@option(
    "--sklearn/--no-sklearn",
    default=None,
    help="Whether transformers will find scikit-learn, which changes its rule. By default, as on this machine.",
)
def recommend(as_json: bool, **arguments: Any) -> None:
    """Find the best setting for an engine, and print its flags.

    Only settings that the engine can run are tried. If none beats plain decoding, the answer says so.

    \b
    Example:
      simlab recommend smollm2-1.7b-135m --hardware cpu-llamacpp-smollm2-1.7b --engine llamacpp
    """
    result = simlab.recommend(**arguments)
    if as_json:
        print_json(result.to_dict())
        return
    if result.speculate:
        interval = f", range {ends}" if (ends := range_text(vars(result))) else ""
        figure = f"expected speedup {result.speedup:.2f}x{interval} ({result.fidelity} rounds)"
        say(f"Speculate with {result.policy}: {figure}.\n{result.settings}\n")
        if result.speedup_with_prefill not in (None, result.speedup):
            say(f"With the time to read each prompt, it is {result.speedup_with_prefill:.2f}x.")
        say(result.reason)
    else:
        say(f"{result.reason}\n{result.next_step or result.settings}")
    if result.near_ties:
        ties = (f"  {tie['speedup']:.2f}x  {tie['policy']}  {tie.get('drafter', '')}" for tie in result.near_ties)
        say("\nNear-ties:\n" + "\n".join(map(str.rstrip, ties)))
    if result.by_drafter:
        say()
        ranked = [row for row in result.by_drafter if not row["left_out"]]
        print_table(ranked, {key: column for key, column in _BY_DRAFTER.items() if ranked[0][key] is not None})
        for row in result.by_drafter[len(ranked) :]:
            say(f"Left out {row['drafter']}: {row['left_out']}")
    if result.by_batch_size:
        say()
        columns = {"batch_size": ("batch", "d"), "policy": ("best", ""), "speedup": ("speedup", ".2f")}
        print_table(result.by_batch_size, columns)
    if result.by_load:
        say()
        rows = [
            row
            | {"marks": "overloaded" if row["overloaded"] else "plain overloaded" if row["baseline_overloaded"] else ""}
            for row in result.by_load
        ]
        print_table(rows, {key: column for key, column in _BY_LOAD.items() if key in rows[0]})
    if result.schedule_settings:
        say(f"\nA length for each batch size (the speedups do not hold for it):\n{result.schedule_settings}")


@click.command()
@option("--engine", default="llamacpp", metavar="[llamacpp|vllm|sglang|mlx]", help="The engine to tune.")
@option("--target", metavar="FILE.gguf", help="The model to speed up, under llama.cpp.")
@option("--launch", metavar="COMMAND", help="For another engine, your command that starts its server with no drafter.")
@option(
    "--drafter",
    multiple=True,
    metavar="MODEL|METHOD",
    help="A draft model, a head, or mtp for the target's own head. With --launch it is repeatable, and may be ngram or "
    "suffix. llama.cpp's and vLLM's n-grams are always tried.",
)
@option("--concurrency", default=1, help="With --launch, how many requests are in flight as the settings are timed.")
@option("--prompts", metavar="FILE", help="Prompts like those that you will send. By default simlab uses its own.")
@o.out("DIR", "The folder for the trace, the profile and the report.")
@option(
    "--minutes",
    type=float,
    help="The time limit, which may cut the prompts and repeats. By default 20, or 60 with --launch.",
)
@option("--max-new-tokens", default=128, help="The most tokens to generate for each prompt.")
@option("--depth", type=int, help="The longest draft to try. By default 16, or with --launch 8, or 15 for a block.")
@option("--repeats", default=3, help="How many times each setting is timed.")
@o.method("if simlab does not recognise it from its file")
@o.group(o.server, o.api_key_env, o.prompt_reading, o.target_sampling, o.as_json)
def tune(as_json: bool, **arguments: Any) -> None:
    """Find and time your engine's fastest speculative flags.

    This starts the server, records the models, replays many settings, and times the best of them on other prompts.
    llama.cpp takes GGUF files, and flags for llama-server may follow --. vLLM, SGLang and MLX take --launch.

    \b
    Examples:
      simlab tune --target big.gguf --drafter small.gguf --out tuned -ngl 99
      simlab tune --engine vllm --launch "vllm serve BIG" --drafter HEAD --concurrency 8 --out tuned
    """
    from simlab.simulation.sweeps.as_timed import flags_label

    result = simlab.tune(progress=True, **o.with_server_flags(arguments))
    if as_json:
        print_json(result.to_dict())
        return
    say(f"{result.reason}\n{result.command if result.speculate else result.next_step or result.settings}\n")
    others = number_of(len(result.timed_on), "other")
    timing = f"Timed these on {others}, in {number_of(result.repeats, 'repeat')}"
    if not result.repeats:
        timing = f"Predicted these for {others}, with no time left to measure them"
    say(f"Replayed {len(result.replayed):,} settings on {number_of(len(result.chosen_on), 'prompt')}. {timing}:\n")
    print_table(
        [row | {"kind": flags_label(row["kind"], row["settings"])} for row in result.to_dict()["timed"]], _TIMED
    )
    say(f"\nThat took {result.seconds / 60:.1f} minutes. {arguments['out']}/tune.json has each setting's flags.")
    if result.report:
        say(f"The report is {result.report}.")
