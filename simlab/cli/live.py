"""The commands that run the models: generate, validate and check-device."""

from typing import Any

import click
from click import option

import simlab
from simlab.cli import options as o
from simlab.cli.output import PREDICTED_AND_MEASURED, print_json, print_spans, print_table, say

_target = option("--target", required=True, metavar="MODEL", help="The large model: a Hugging Face name or a folder.")
_DRAFTER_HELP = "A draft model, a head, mtp for the target's own head, or a drafter with no model such as lookup."


@click.command()
@_target
@option("--drafter", metavar="MODEL", help=_DRAFTER_HELP)
@option("--prompt", multiple=True, metavar="TEXT", help="A prompt. Repeatable.")
@option("--prompts", metavar="FILE", help=o.PROMPTS_HELP)
@option("--policy", default="static:k=5", metavar="SPEC", help="When to stop drafting.")
@option("--max-new-tokens", default=128, help="The most tokens to generate for each prompt.")
@option("--check/--no-check", default=True, help="Whether to decode with no speculation too, and compare the outputs.")
@option("--drafter-device", help="The drafter's device under --schedule async. By default it is the target's.")
@o.group(o.one_profile, o.loading, o.prompt_reading, o.sampling, o.schedule)
@o.group(o.keep_top, o.functions, o.blocks, o.unmask_threshold, o.as_json)
def generate(prompt: tuple[str, ...], prompts: str | None, as_json: bool, **arguments: Any) -> None:
    """Generate text with speculative decoding, and time it.

    \b
    Example:
      simlab generate --target openai-community/gpt2 --drafter distilbert/distilgpt2 --prompt "Once upon"
    """
    if bool(prompt) == bool(prompts):
        raise click.UsageError("Give either --prompt TEXT or --prompts FILE.")
    results = simlab.generate(prompts=prompts or prompt, **arguments)
    if as_json:
        print_json({"results": [result.to_dict() for result in results]})
        return
    for result in results:
        print_spans(result.spans)
        say(
            f"\nRequest {result.id}: {len(result.tokens)} tokens in {len(result.rounds)} rounds, "
            f"{result.tokens_per_second:.1f} tokens/s; prefill took {result.prefill_ms:.0f} ms apart."
        )
        if result.plain:
            place = result.departs_at
            words = "The output is the same." if place is None else f"The output departs from it at token {place}."
            say(f"Plain decoding: {result.plain.tokens_per_second:.1f} tokens/s. {words}")


@click.command()
@_target
@option("--drafter", required=True, metavar="MODEL", help=_DRAFTER_HELP)
@option("--prompts", required=True, metavar="FILE", help=o.PROMPTS_HELP)
@option("--policy", multiple=True, metavar="SPEC", help="The settings to run, such as static:k=2/4. Repeatable.")
@option("--hardware", metavar="PROFILE", help="A profile of this machine. By default one is measured first.")
@option("--max-new-tokens", default=64, help="The most tokens to generate for each prompt.")
@option("--depth", type=int, help="The longest draft to record. By default it is what the policies need.")
@option("--repeats", default=3, help="How many times each setting is timed.")
@o.plot("the predictions beside the measurements")
@o.group(o.loading, o.prompt_reading, o.schedule, o.keep_top, o.functions, o.blocks, o.unmask_threshold, o.as_json)
def validate(policy: tuple[str, ...], plot: str | None, as_json: bool, **arguments: Any) -> None:
    """Measure real speedups, and set the predictions beside them.

    This records and profiles the models, predicts each policy's speedup, and then runs the policy against the clock.

    \b
    Example:
      simlab validate --target openai-community/gpt2 --drafter distilbert/distilgpt2 --prompts prompts.txt
    """
    arguments |= {"policies": policy} if policy else {}
    table = simlab.validate(**arguments, progress=True)
    rows = table.to_dict("records")
    means = {key: value for key, value in table.attrs.items() if key.startswith("mean_")}
    if as_json:
        print_json({"results": rows, **means})
    else:
        for row in rows:
            agreement = "same" if row["rounds_match"] else f"not as the {row['predicted_rounds']} predicted"
            row["rounds"] = f"{row['measured_rounds']}, {agreement}"
        columns = {"policy": ("policy", ""), "rounds": ("rounds", ""), **PREDICTED_AND_MEASURED}
        columns |= {"error": ("error", "+.1%"), "noise": ("noise", ".1%"), "flat_speedup": ("flat formula", ".2f")}
        print_table(rows, columns)
        for spec, place in ((row["policy"], place) for row in rows for place in row["departures"]):
            say(f"{spec} leaves the recorded output of request {place['id']} at token {place['position']}.")
        say("Mean error {mean_error:.1%}; flat formula {mean_flat_error:.1%}; noise {mean_noise:.1%}.".format(**means))
    if plot:
        simlab.plots.write(simlab.plots.validation, table, plot)


@click.command("check-device")
@option("--target", metavar="MODEL", help="Check this model and --drafter, in place of the built-in tiny models.")
@option("--drafter", metavar="MODEL", help=_DRAFTER_HELP)
@option("--prompts", metavar="FILE", help="The prompts for your own models. By default they are three short questions.")
@option(
    "--max-new-tokens",
    type=int,
    help="The most tokens for each prompt. By default 64 for your own models, and 20 otherwise.",
)
@o.group(o.loading, o.as_json)
def check_device(as_json: bool, **arguments: Any) -> None:
    """Check that recording and real decoding agree on your GPU.

    Run this once on a new machine, before a long recording. With no options it uses tiny built-in models.

    \b
    Example:
      simlab check-device
    """
    result = simlab.check_device(**arguments, progress=True)
    if as_json:
        print_json(result.to_dict())
    else:
        columns = {"name": ("drafter", ""), "rounds": ("live rounds", "d"), "accepted": ("accepted", "d")}
        print_table(result.to_dict()["pairs"], columns | {"verdict": ("recording and live", "")})
        for pair in (pair for pair in result.pairs if pair.detail):
            say(f"{pair.name}: {pair.detail}")
        say(result.conclusion)
    if not result.passed:
        raise SystemExit(1)
