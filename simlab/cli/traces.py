"""The commands that make and handle traces: record, import, export, info, merge, synth and select."""

from typing import Any

import click
from click import option

import simlab
from simlab.cli import options as o
from simlab.cli.output import print_facts, print_json, say
from simlab.core.errors import number_of, one_of
from simlab.core.files import several
from simlab.core.notes import collecting

_out = o.out("TRACE", "The trace to write: Parquet, or JSON Lines if its name ends in .jsonl.")


def _in_brief(facts: dict[str, Any]) -> str:
    words = [number_of(facts[f"{noun}s"], noun) for noun in ("request", "token", "round") if f"{noun}s" in facts]
    patterns = {
        "agreement": "the drafter is right at {:.1%} of them",
        "tokens_per_round": "{:.4f} tokens a round",
        "speculation": "speculation {}",
        "tokens_per_second": "{:.2f} tokens a second",
        "measured_speedup": "measured speedup {:.3f}",
    }
    words += [pattern.format(facts[key]) for key, pattern in patterns.items() if key in facts]
    if facts.get("temperature") and facts.get("drafter"):
        words.append(f"its drafts are {'greedy' if facts.get('draft_sampling') == 'greedy' else 'sampled'}")
    return f"({'synthetic' if facts.get('synthetic') else facts['kind']}): {', '.join(words)}."


def _announce(path: object, trace: Any) -> None:
    say(f"Wrote {path} {_in_brief(simlab.trace_info(trace))}")


@click.command()
@option(
    "--target",
    metavar="MODEL|URL",
    help="The large model: a Hugging Face name, a folder, a GGUF file, or a running server.",
)
@option(
    "--drafter",
    multiple=True,
    metavar="MODEL|URL|served",
    help="A causal, masked or Fast-dLLM v2 model, a head, mtp for the target's own, a second server, or served for the "
    "server's own. N-gram drafters need none. Repeatable: the target runs once, and each gets a trace.",
)
@option("--prompts", metavar="FILE", help=o.PROMPTS_HELP)
@option(
    "--completions",
    metavar="FILE",
    help="Prompts with outputs that you already have, or a trace. "
    "The target then only reads them, for a head or for sampled drafts.",
)
@option(
    "--max-new-tokens",
    type=int,
    help="The most tokens for each prompt. By default 256, or as many as the completions have.",
)
@option("--depth", default=32, help="The longest draft to record, and so the longest that can be replayed exactly.")
@option(
    "--batch-size",
    default=16,
    help="How many prompts, or start positions of a block drafter, go in one pass. A server gets at most this many "
    "requests at once, and by default 8.",
)
@o.out("TRACE|DIR", "The trace to write, as Parquet or .jsonl. With several drafters it is a folder.")
@o.group(o.loading, o.prompt_reading, o.sampling, o.keep_top, o.functions, o.blocks)
@o.numbers(
    float,
    "--unmask-threshold",
    "unmask_thresholds",
    default=["0.05"],
    help="A diffusion drafter unmasks the tokens likelier than this. Several, as in 0.05/0.5, give a trace each.",
)
@option(
    "--tree",
    "trees",
    multiple=True,
    metavar="SHAPE",
    callback=o.tree_shapes,
    help="Also record this draft tree, as in topk=4,steps=5. Repeatable, and may be a grid.",
)
@option("--shard", metavar="i/n", help="Record only every n-th prompt, starting from number i, counted from 0.")
@o.api_key_env
@o.method("for --drafter served")
@option("--tokenizer", metavar="MODEL", help="The model's name or folder, for a server that does not tokenize.")
@o.server
def record(**arguments: Any) -> None:
    """Record a trace by running a target and a drafter on prompts.

    If a recording is killed, the same command goes on from where it stopped. With GGUF files, flags for llama-server
    itself may follow --.

    \b
    Example:
      simlab record --target openai-community/gpt2 --drafter distilbert/distilgpt2 \\
        --prompts prompts.txt --out gpt2.parquet
    """
    from simlab.recording.entry import recorder_for

    drafters = arguments["drafter"]
    arguments["drafter"] = list(drafters) if len(drafters) > 1 else next(iter(drafters), None)
    if recorder := recorder_for(arguments["target"], arguments["drafter"]):
        subject = "a server" if recorder is simlab.record_server else "GGUF files"
        given = o.taken_by(recorder, o.with_server_flags(o.given(arguments)), subject)
        traces = several(simlab.record(given.pop("target", None), progress=True, **given))
    else:
        arguments = o.with_server_flags(arguments)
        o.uses_gguf(arguments)  # This refuses llama-server's options.
        taken = o.taken_by(simlab.record_thresholds, arguments, "models that run here")
        traces = simlab.record_thresholds(progress=True, **taken)
    for trace in traces:
        _announce(trace.source, trace)


@click.command("import")
@click.argument("paths", nargs=-1, required=True)
@o.out("TRACE|DIR", "The trace to write. With several runs, each run's name is added to it.")
@option("--run", "--drafter", metavar="TEXT", help="Keep only the runs or drafters with this text in their names.")
@option("--baseline", metavar="FILE", help="For Spec-Bench: its file of answers with no speculation.")
@o.method("where the log does not say")
@option("--tokenizer", metavar="MODEL", help="Read saved chats, with this model's tokenizer and chat template.")
@option("--chat-template", metavar="FILE", help="A Jinja template for the chats, in place of the model's.")
@option("--keep-good", is_flag=True, help="Leave out damaged records instead of stopping.")
@o.column("drafted=gamma", "id, group, round, drafted, accepted, tokens, confidence")
@o.as_json
def import_(out: str, as_json: bool, **arguments: Any) -> None:
    """Make traces from logs of every round, or from saved chats.

    PATHS are files or folders, and their format is recognised. For a server's log, which has only totals, use `simlab
    advise`.

    \b
    Example:
      simlab import responses.jsonl --method eagle3 --out eagle3.parquet
    """
    from simlab.engines.importing.importer import places

    with collecting() as notes:
        saved = places(simlab.import_logs(out=out, **arguments), out)
    if as_json:  # The facts of a single trace stand at the top too.
        traces = [{"out": str(path)} | simlab.trace_info(trace) for path, trace in saved.items()]
        print_json((traces[0] if len(traces) == 1 else {}) | {"traces": traces, "notes": notes})
        return
    for path, trace in saved.items():
        _announce(path, trace)


@click.command()
@click.argument("trace")
@o.out("FILE.jsonl", "The file to write. It is compressed if its name ends in .gz.")
def export(trace: str, out: str) -> None:
    """Write a trace as JSON Lines, for other programs to read.

    \b
    Example:
      simlab export gpt2-distilgpt2 --out trace.jsonl
    """
    simlab.load_trace(trace).export(out)
    say(f"Wrote {out}.")


@click.command()
@click.argument("trace", required=False)
@o.as_json
def info(trace: str | None, as_json: bool) -> None:
    """Check and describe a trace, or list the bundled traces.

    \b
    Example:
      simlab info smollm2-1.7b-135m
    """
    from simlab.core import bundled

    def shown(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "; ".join(map(shown, value))
        if isinstance(value, dict):
            return ", ".join(f"{key} {item}" for key, item in list(value.items())[:20]) or "-"
        if isinstance(value, list):
            return ", ".join(map(str, value)) or "-"
        return f"{value:.4f}" if isinstance(value, float) else value

    facts = simlab.trace_info(trace) if trace else {"bundled traces": list(bundled.traces())}
    if as_json:
        print_json(facts)
        return
    if trace:
        say(f"{trace} is a sound trace {_in_brief(facts)}\n")
    print_facts({name: shown(value) for name, value in facts.items()})


@click.command()
@click.argument("traces", nargs=-1, required=True)
@_out
@option("--allow-missing", is_flag=True, help="Join the shards that are given, even if some are missing.")
def merge(out: str, **arguments: Any) -> None:
    """Join the parts that `record --shard` wrote into one trace.

    \b
    Example:
      simlab merge shard-0.parquet shard-1.parquet --out whole.parquet
    """
    trace = simlab.merge_traces(**arguments)
    trace.save(out)
    _announce(out, trace)


@click.command()
@option("--acceptance", type=float, required=True, help="The share of positions at which the drafter is right.")
@option(
    "--burstiness", default=0.0, help="How much right guesses cluster: the correlation between neighbouring positions."
)
@option("--informative", default=1.0, help="The share of confidences that tell right from wrong.")
@option("--requests", default=100, help="How many requests to draw.")
@option("--tokens", default=256, help="The output tokens of each request.")
@option("--depth", default=20, help="The longest draft that the trace can answer exactly.")
@option("--seed", default=0, help="The seed for the random draws.")
@_out
def synth(out: str, **arguments: Any) -> None:
    """Make up a trace with an acceptance that you choose.

    It needs no model. Results from it are labelled as estimated.

    \b
    Example:
      simlab synth --acceptance 0.7 --out made-up.parquet
    """
    trace = simlab.synthetic_trace(**arguments)
    trace.save(out)
    _announce(out, trace)


@click.command()
@click.argument("trace")
@option("--group", "groups", multiple=True, metavar="NAME", help="Keep this group's requests. Repeatable.")
@option("--share", type=float, help="Keep this share of the prompts, drawn at random.")
@option("--rest", is_flag=True, help="Keep the prompts that --share leaves, under the same seed.")
@option("--seed", default=0, help="The seed for the random draws.")
@option(
    "--vocabulary", metavar="FILE|N", help="Let the drafter draft only the token ids in this file, or those below N."
)
@_out
def select(
    trace: str, groups: tuple[str, ...], share: float | None, rest: bool, seed: int, vocabulary: str | None, out: str
) -> None:
    """Copy some of a trace's requests or vocabulary into a new trace.

    Use it to keep one group of requests, to fit a policy on some prompts and test it on the rest, or to see what a
    smaller draft vocabulary would do.

    \b
    Example:
      simlab select smollm2-1.7b-135m --share 0.5 --out train.parquet
    """
    if share is None and (rest or not (groups or vocabulary)):
        raise click.UsageError("Give --share." if rest else "Give --group, --share or --vocabulary.")
    part = simlab.load_trace(trace)
    if groups:
        known = simlab.trace_info(part)["groups"]
        for name in groups:
            one_of("group", name, known)
        part = part.select(lambda request: request["group"] in groups)
    if share is not None:
        part = part.split(share, seed)[rest]
    if vocabulary:
        part = simlab.cut_vocabulary(part, int(vocabulary) if vocabulary.isdecimal() else vocabulary)
    part.save(out)
    say(f"Wrote {out}: {number_of(len(part), 'request')}.")
