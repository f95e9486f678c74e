"""The commands that make and describe hardware profiles: profile and hardware."""

from pathlib import Path
from typing import Any

import click
from click import option

import simlab
from simlab.cli import options as o
from simlab.cli.output import print_facts, print_json, print_table, say
from simlab.core.notes import announce, collecting, notify
from simlab.engines import shell

_USUAL_WIDTH = 5  # A draft of four tokens is verified in a pass of this width.
_MEASURING = ("drafter", "dtype", "device", "widths", "context", "long_context", "batch_sizes", "topks", "repeats")
_ESTIMATING = ("draft_config", "device", "bandwidth_gbs", "tflops", "bits", "draft_bits", "tensor_parallel", "context")
# Each way of making a profile is chosen by one argument, and takes these others.
_MODES = {
    "from_bench": ("draft_bench", "pick", "draft_pick", "columns", "draft_ms", "target_ms"),
    "target_config": _ESTIMATING,
    "target": (*_MEASURING, "block_size", "sub_block_size", "draft_logits", "signals", "llamacpp", "server_flags"),
}
_SERVER_ONLY = ("method", "hardware", "api_key_env")
_SERVER = ("drafter", "widths", "context", "long_context", "batch_sizes", "repeats", "target_ms", *_SERVER_ONLY)
_HELP_SECTIONS = {
    "To measure this machine": ("target", *_MODES["target"], *(name for name, _ in o.SERVER_FLAGS.values())),
    "To measure a running server (with --target URL and the flags above)": _SERVER_ONLY,
    "To read a benchmark": ("from_bench", *_MODES["from_bench"]),
    "To estimate (with --device and --context too)": ("target_config", *_MODES["target_config"]),
}


class _HelpByMode(click.Command):
    """Lists each flag in the help under the first way of making a profile that takes it."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[Any]] = {heading: [] for heading in ("Options", *_HELP_SECTIONS)}
        for item in self.get_params(ctx):
            if isinstance(item, click.Option):
                heading = next((heading for heading, names in _HELP_SECTIONS.items() if item.name in names), "Options")
                sections[heading].append(item.get_help_record(ctx))
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def _summary(profile: Any) -> str:
    """Say what a plain token, a verify pass and a drafter's pass cost."""
    text = f"A plain token takes {profile.target_ms:.4g} ms ({profile.basis})."
    if profile.is_flat:
        text += " No pass over several tokens is timed."
    else:
        verify_ms = float(profile.verify(_USUAL_WIDTH)) + (_USUAL_WIDTH - 1) * profile.verify_token_ms
        takes = "is estimated to take" if profile.verify_estimated else "takes"
        text += f" A pass over {_USUAL_WIDTH} tokens {takes} {verify_ms / profile.target_ms:.2f} times as long."
    if profile.draft_ms is None:
        return f"{text} No drafter's pass is timed."
    return f"{text} The drafter's pass takes {profile.draft_ms:.4g} ms."


def _describe(profile: Any, name: str) -> None:
    """Print a profile's main figures, how to use it, and then its keys: first the words, and then the times."""

    def shown(value: Any) -> str:
        if isinstance(value, dict):
            texts = {key: f"({shown(item)})" if isinstance(item, dict) else shown(item) for key, item in value.items()}
            return ", ".join(f"{key}: {text}" for key, text in texts.items())
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    say(f"{_summary(profile)}\n{shell.join(['--hardware', name])}\n")
    fields = sorted(profile.model_dump(exclude_defaults=True).items(), key=lambda item: not isinstance(item[1], str))
    print_facts({key: shown(value) for key, value in fields})


def _draw_beside(profile: Any, path: str) -> bool:
    """Draw the profile's curve under a name that simlab chose, unless a file of the user's has it. Say if it did."""
    from simlab.core.files import pictures, scratch_folder

    if pictures.is_users_file(path):
        text = f"{path} may be your own, so it stays as it is, and no curve is drawn. --plot FILE draws one."
        notify("name-taken", text, path)
        return False
    with scratch_folder() as folder:
        simlab.plots.write(simlab.plots.verify_curve, profile, folder / "curve.png")
        pictures.copy_as_simlabs(folder / "curve.png", path)
    return True


@click.command(cls=_HelpByMode)
@o.out("FILE.toml", "The profile to write.")
@option(
    "--plot",
    metavar="FILE",
    help="Where to draw the target's time by tokens in a pass. By default it is a PNG beside --out.",
)
@option(
    "--target",
    metavar="MODEL",
    help="Measure this machine with this model: a Hugging Face name, a folder, a GGUF file, or a server's URL.",
)
@option(
    "--drafter",
    multiple=True,
    metavar="MODEL",
    help="The drafter to measure, or with a URL a second URL or served. Repeatable for Hugging Face models.",
)
@o.method("if the server does not show it")
@option("--hardware", metavar="PROFILE", help="With --drafter served, a profile of the same server with no drafter.")
@o.api_key_env
@o.numbers(int, "--widths", help="The numbers of tokens in a verify pass to time, as in 2..9/16.")
@option("--context", type=int, help="The tokens before the timed pass. By default 128, or 512 for an estimate.")
@option("--long-context", default=1024, help="A second context, to find how time grows with it. 0 leaves it out.")
@o.numbers(int, "--batch-sizes", help="The batch sizes to time. By default 4/16, and 1 leaves them out.")
@o.numbers(
    int,
    "--topk",
    "topks",
    help="The branches in a step of a draft tree to time. By default 2/4/8, and 1 leaves them out.",
)
@option(
    "--repeats",
    type=int,
    help="How many times to time each pass. By default 7, or 5 on a running server, or 3 starts of llama-server.",
)
@o.group(o.loading, o.blocks, o.functions)
@option(
    "--from-bench",
    multiple=True,
    metavar="FILE",
    help="Read the target's results from llama-bench or `vllm bench serve`. Repeatable.",
)
@option(
    "--draft-bench",
    multiple=True,
    metavar="FILE",
    help="The drafter's results or, for vLLM, those of runs with speculation. Repeatable.",
)
@option("--pick", multiple=True, help="Choose among the configurations in --from-bench, by number, KEY=VALUE or text.")
@option("--draft-pick", multiple=True, help="Choose among the configurations in --draft-bench.")
@o.column("tok_s=Speed", "k, tok_s, ms_per_token, acceptance_rate, concurrency, condition")
@o.times
@option(
    "--target-config",
    metavar="PATH",
    help="Estimate from the target's config.json, for a --device that `simlab hardware` lists.",
)
@option("--draft-config", metavar="PATH", help="The drafter's config.json, or mtp for the target's own head.")
@option("--bandwidth-gbs", type=float, help="The memory bandwidth, in GB/s, of a device that is not listed.")
@option("--tflops", type=float, help="The dense 16-bit TFLOPS of a device that is not listed.")
@option("--bits", type=float, help="The bits in each of the target's weights. By default the config says.")
@option("--draft-bits", type=float, help="The bits in each of the drafter's weights. By default they are --bits.")
@option("--tensor-parallel", default=1, help="How many devices each model is split over.")
@o.group(o.server, o.as_json)
def profile(out: str, plot: str | None, as_json: bool, **arguments: Any) -> None:
    """Make a hardware profile by measuring, reading or estimating.

    A profile holds the times of a target's and a drafter's passes on one machine. Give --target to measure this
    machine or a running server, --from-bench to read another program's benchmark, or --target-config to estimate with
    no machine at hand.

    \b
    Examples:
      simlab profile --target big.gguf --drafter small.gguf --out machine.toml
      simlab profile --target http://127.0.0.1:8000 --out server.toml
      simlab profile --from-bench big.json --draft-bench small.json --out machine.toml
      simlab profile --target-config big/config.json --device h100-sxm --out h100.toml
    """
    from simlab.core.files import is_stream, plain_name, reserve
    from simlab.engines.remote.client import is_url
    from simlab.hardware.caveats import noise_caveats

    given = o.with_server_flags(o.given(arguments))
    if len(drafters := given.pop("drafter", ())):
        given["drafter"] = list(drafters) if drafters[1:] else drafters[0]
    is_server = is_url(given.get("target"))
    is_gguf = not is_server and o.uses_gguf(given)
    if drafters[1:] and (is_server or is_gguf):
        raise click.UsageError("A server times one drafter at a time. Make a profile for each, and sweep with all.")
    mode = next((mode for mode in _MODES if mode in given), None)
    if mode is None:
        raise click.UsageError(
            "Give --target to measure, --from-bench to read a benchmark, or --target-config to estimate."
        )
    for key in given:
        if key not in (mode, *(_SERVER if is_server and mode == "target" else _MODES[mode])):
            what = (
                f" {'URL' if is_server else 'MODEL'}" if mode == "target" and (is_server or key in _SERVER_ONLY) else ""
            )
            raise click.UsageError(f"{o.flag_of(key)} does not go with {o.flag_of(mode)}{what}.")
    first = given.pop(mode)
    beside = None if plot or is_stream(out) else str(Path(out).with_name(f"{plain_name(out).stem}-curve.png"))
    if beside:
        reserve(out, beside)
    with collecting() as notes:
        if mode == "from_bench":
            made = simlab.profile_from_bench(first, **given)
        elif mode == "target_config":
            made = simlab.roofline_profile(first, given.pop("draft_config", None), **given)
        elif is_server:
            made = simlab.profile_server(first, progress=True, **given)
        elif is_gguf:
            made = simlab.profile_gguf(first, progress=True, **o.for_gguf(simlab.profile_gguf, given))
        else:
            made = simlab.measure_profile(first, progress=True, **given)
        made.save(out)
        if plot:
            simlab.plots.write(simlab.plots.verify_curve, made, plot)
        elif beside and _draw_beside(made, beside):
            plot = beside
        announce(noise_caveats(made))
    if as_json:
        print_json(made.model_dump(mode="json") | {"pricing": made.pricing, "out": out, "plot": plot, "notes": notes})
        return
    say(f"Wrote {out} and {plot}." if plot else f"Wrote {out}.")
    _describe(made, out)


@click.command()
@click.argument("name", required=False)
@o.as_json
def hardware(name: str | None, as_json: bool) -> None:
    """List the profiles, devices and models, or describe one.

    NAME is a bundled profile, a TOML file, a device or a model.

    \b
    Examples:
      simlab hardware cpu-llamacpp-smollm2-1.7b
      simlab hardware rtx-5090
    """
    from simlab.hardware import catalogue

    if name and not Path(name).exists() and (entry := _catalogue_entry(name)):
        if as_json:
            print_json(entry)
            return
        flag = "--device" if "tflops" in entry else "--target"
        say(f"simlab lists this. Give it to `simlab estimate` as:\n{shell.join([flag, name])}\n")
        print_facts(entry)
        return
    profiles = [simlab.load_profile(name)] if name else simlab.bundled_profiles()
    rows = [profile.model_dump(mode="json") | {"pricing": profile.pricing} for profile in profiles]
    if name:
        print_json(rows[0]) if as_json else _describe(profiles[0], name)
        return
    devices = [{"name": key} | device._asdict() for key, device in catalogue.devices().items()]
    if as_json:
        print_json({"profiles": rows, "devices": devices, "models": catalogue.models()})
        return
    say("Give a profile or a device as --hardware. `simlab hardware NAME` has the figures and the source of each.\n")
    times = {"target_ms": ("target ms", ".1f"), "draft_ms": ("draft ms", ".1f")}
    words = {key: (key, "") for key in ("pricing", "basis", "description")}
    print_table(rows, {"name": ("--hardware", ""), **times, **words})
    _print_names("maker", "--device", sorted((device["maker"], device["name"]) for device in devices))
    _print_names("owner", "models", [model.partition("/")[::2] for model in catalogue.models()])


def _catalogue_entry(name: str) -> dict[str, Any] | None:
    from simlab.hardware import catalogue

    if device := catalogue.device_named(name):
        return device._asdict()
    return catalogue.model_config(name)


def _print_names(group_heading: str, heading: str, names: list[tuple[str, str]]) -> None:
    """Print a row for each group, from pairs of a group and a name."""
    groups = dict.fromkeys(group for group, _ in names)
    rows = [{"group": one, "names": ", ".join(name for group, name in names if group == one)} for one in groups]
    say()
    print_table(rows, {"group": (group_heading, ""), "names": (heading, "")})
