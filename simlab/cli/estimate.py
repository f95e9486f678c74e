"""The command that answers before anything has run: estimate."""

from typing import Any

import click
from click import option

import simlab
from simlab.cli import options as o
from simlab.cli.output import VERDICTS, paragraph, print_json, print_table, ranged_text, say

_SPEED = {"speedup": ("speedup (estimated)", ".2f"), "range": ("range", "")}
_BY_LENGTH = {"k": ("k", "d"), "tokens_per_round": ("tokens a round", ".2f"), "round_ms": ("round ms", ".1f"), **_SPEED}
_BY_DRAFTER = {
    "drafter": ("drafter", ""),
    "method": ("method", ""),
    "best_k": ("best k", "d"),
    **_SPEED,
    "acceptance_basis": ("acceptance from", ""),
    "memory": ("", ""),
}
_BASES = {
    "given": "follows from yours",
    "pair and task": "follows from what was published for this pair and task",
    "pair": "follows from this pair's published tasks, and the range allows for yours",
    "other pairs": "is the median of similar pairs, and the range allows for that",
}


def _ending(facts: dict[str, Any], key: str, words: str) -> str:
    """Say where the gain ends as the batch or the context grows. `words` has a place for its size."""
    rows, ends = facts[f"by_{key}"], facts["stops_paying_at"]
    at, soonest = ends[key], ends[f"{key}_low"]
    text = f"lasts to {words.format(rows[-1][key])}" if at is None else f"ends by {words.format(at)}"
    return text + (f" (it may end by {soonest:,})" if soonest not in (None, at) and soonest > facts[key] else "")


def _memory(memory: dict[str, Any]) -> str:
    parts = ", ".join(f"{name} {memory[f'{name}_gb']:.1f}" for name in ("target", "drafter", "cache"))
    text = f"It needs {memory['needed_gb']:.1f} GB ({parts})"
    if memory["fits"] is None:
        return f"{text}. Give --memory-gb to see whether that fits."
    if not memory["fits"]:
        return f"{text}, and does not fit in the {memory['usable_gb']:.1f} GB that can be used."
    room = f", with room for {memory['most_requests']:,} such requests" if memory["most_requests"] else ""
    return f"{text}, and fits in the {memory['usable_gb']:.1f} GB that can be used{room}."


def _print_answer(facts: dict[str, Any], rows: list[dict[Any, Any]]) -> None:
    target, drafter = (
        facts[model] + (f" at {facts[bits]:.3g} bits" if facts[bits] else "")
        for model, bits in (("target", "bits"), ("drafter", "draft_bits"))
    )
    k, too_large = facts["k"], facts["memory"] and facts["memory"]["fits"] is False
    verdict = "It does not fit in memory." if too_large else VERDICTS[facts["verdict"]]
    say(f"{verdict} Best: k={k}, at {ranged_text(facts)}, by estimate, with {facts['drafter']}.")
    if facts["settings"]:
        say(facts["settings"])
    say()
    paragraph(("" if too_large else "The command below would narrow the range most. ") + facts["then"])
    say(facts["next_step"])
    if ranked := facts.get("by_drafter"):
        say()
        print_table([row | {"memory": "does not fit" * (row["fits"] is False)} for row in ranked], _BY_DRAFTER)
    say(f"\n{target}, with {drafter}")
    machine = f"{facts['device']} under {facts['engine'] or 'any engine'}"
    say(f"on {machine}, at a batch size of {facts['batch_size']} and a context of {facts['context']:,} tokens\n")
    print_table([row for row in rows if row["k"] <= max(k + 2, 8) or row["k"] % 4 == 0], _BY_LENGTH)
    say()
    needed = facts["break_even_acceptance"]
    paragraph(
        f"At k={k}, {facts['acceptance']:.0%} of drafted tokens are accepted, which "
        f"{_BASES[facts['acceptance_basis']]}. "
        + (f"It breaks even at {needed:.1%}." if needed <= 1 else "No acceptance would break even."),
        "  - ",
    )
    if facts["best_k"]:
        limits = (("batch_size", "a batch size of {:,}"), ("context", "a context of {:,} tokens"))
        endings = [_ending(facts, key, words) for key, words in limits if facts[f"by_{key}"]]
        paragraph(f"Memory aside, its gain {', and '.join(endings)}.", "  - ")
    if facts["memory"]:
        paragraph(_memory(facts["memory"]), "  - ")


@click.command()
@option(
    "--target",
    metavar="MODEL",
    help="The model to speed up: a Hugging Face name, a folder, a config.json or a GGUF file.",
)
@option(
    "--drafter",
    metavar="MODEL|METHOD",
    help="A draft model, a head, or a method such as mtp or eagle3. By default the known ones are ranked.",
)
@option("--device", metavar="NAME", help="A device that `simlab hardware` lists, such as rtx-4090.")
@option("--engine", metavar=o.ALL_ENGINE_NAMES, help="The engine that is to run it. With none, the range is wide.")
@option("--task", help="The kind of text, such as chat, code or math, for the published acceptance.")
@option(
    "--acceptance",
    "--alpha",
    type=o.share,
    metavar="SHARE",
    help="Accepted over drafted tokens at --k, as 0.7 or 70%. By default published figures stand in.",
)
@option("--k", type=int, help="The draft length at which --acceptance holds. By default it is 1.")
@option("--bits", type=float, help="The bits in each of the target's weights. By default its config or file says.")
@option("--draft-bits", type=float, help="The bits in each of the drafter's weights.")
@option("--tensor-parallel", default=1, help="How many devices each model is split over.")
@option("--bandwidth-gbs", type=float, help="The memory bandwidth, in GB/s, of a device that is not listed.")
@option("--tflops", type=float, help="The dense 16-bit TFLOPS of a device that is not listed.")
@option("--memory-gb", type=float, help="One device's memory, where it is not what the list says.")
@option("--max-k", default=16, help="The longest draft to predict.")
@o.plot("the speedup by draft length, batch size and context")
@o.group(o.one_profile, o.batch_size, o.context, o.as_json)
def estimate(as_json: bool, plot: str | None, **arguments: Any) -> None:
    """Estimate speedups from names, before anything is downloaded.

    The times come from the models' sizes and the device's figures, or from a profile. The acceptance is yours, or a
    published one. Every speedup has a range, and a log or a trace tells more.

    \b
    Examples:
      simlab estimate --target Qwen/Qwen3-32B --device h100-sxm --engine vllm
      simlab estimate --acceptance 0.7 --draft-ms 6 --target-ms 50
    """
    from simlab.advice.estimate import estimated

    answer = estimated(**arguments)  # This is `simlab.estimate` short of its DataFrame, which would double the wait.
    facts, rows = answer.facts, answer.rows
    if plot:
        simlab.plots.save(simlab.plots.estimate_figure(answer.frame()), plot)
    if as_json:
        print_json({"fidelity": "estimated", **facts, "predictions": rows})
    elif "target" in facts:
        _print_answer(facts, rows)
    else:
        best = f"Best in this model: k={facts['k']}, at {ranged_text(facts)}."
        say(f"{VERDICTS[facts['verdict']]} {best if facts['best_k'] else 'In this model no length pays.'}\n")
        print_table(rows, _BY_LENGTH)
