"""Options that several commands share."""

import dataclasses
import inspect
import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click import option
from click.core import ParameterSource

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_TREES
from simlab.drafters.methods import METHODS
from simlab.engines import ADVISED_ENGINES, BUILT_IN_ENGINES
from simlab.simulation.options import Options

Decorator = Callable[[Any], Any]


def _listed(names: Iterable[str]) -> str:
    """Return the metavar of an option that takes a name. The API checks the name, so that plug-ins count too."""
    return f"[{'|'.join(names)}]"


ENGINE_NAMES = _listed(BUILT_IN_ENGINES)
ALL_ENGINE_NAMES = _listed(BUILT_IN_ENGINES + ADVISED_ENGINES)


def method(when: str) -> Decorator:
    names = ", ".join(METHODS.built_in)
    return option("--method", metavar="NAME", help=f"The kind of drafter, {when}: {names}.")


def shared(name: str) -> Decorator:
    """Return the flag for a field of `simlab.Options`."""
    field = next(field for field in dataclasses.fields(Options) if field.name == name)
    about, flag = field.metadata, "--" + name.replace("_", "-")
    if isinstance(field.default, bool):
        flags = f"{flag}/--{about['off']}" if about["off"] else flag
        return option(flags, is_flag=True, default=field.default, help=about["help"])
    metavar = _listed(about["choices"]) if about["choices"] else "SPEC" if about["kind"] is str else None
    return option(flag, default=field.default, type=about["kind"], metavar=metavar, help=about["help"])


def group(*options: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for one in reversed(options):
            command = one(command)
        return command

    return apply


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that the user gave, without those that are at their defaults."""
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in arguments.items() if source(name) != ParameterSource.DEFAULT}


def flag_of(name: str) -> str:
    """Return what the user writes for this argument of the running command."""
    parameter = next(item for item in click.get_current_context().command.params if item.name == name)
    return parameter.opts[0] if isinstance(parameter, click.Option) else name.upper()


def numbers(kind: type, *names: str, **settings: Any) -> Decorator:
    """Return a repeatable option whose values may be lists or ranges, as in a policy's grid."""

    def read(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[Any]:
        from simlab.policies.specs import expand_values

        try:
            return list(dict.fromkeys(kind(value) for text in texts for value in expand_values(text)))
        except ValueError as error:
            message = str(error) if isinstance(error, SimlabError) else "write numbers as 1/8/32."
            raise click.BadParameter(message) from None

    return option(*names, multiple=True, callback=read, **settings)


def share(text: str) -> float:
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def out(metavar: str, help: str) -> Decorator:
    return option("--out", required=True, metavar=metavar, help=help)


def column(example: str, roles: str) -> Decorator:
    text = f"Say what a table's column holds, as in {example}. The roles include {roles}, and ignore. Repeatable."
    return option("--column", "columns", multiple=True, metavar="ROLE=HEADING", help=text)


def plot(what: str) -> Decorator:
    return option("--plot", metavar="FILE", help=f"Draw {what}, as PNG, PDF or SVG.")


def tree_shapes(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    """Read a repeated option whose values may be grids, as in topk=2/4,steps=3..5."""
    from simlab.policies.specs import expand_values, parse_options
    from simlab.traces.tree_shape import parse_trees

    shapes: list[str] = []
    for text in texts:
        axes = [
            [f"{key}={value}" for value in expand_values(values)] for key, values in parse_options(text, text).items()
        ]
        shapes += map(",".join, itertools.islice(itertools.product(*axes), MAX_TREES + 1))
    parse_trees(shapes)  # A wrong shape is refused before torch is loaded.
    return shapes


def _template(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    from simlab.core.files import read_text

    if text and "{" not in text and len(text) < 255 and Path(text).is_file():
        return read_text(text, strict=True)
    return text


def _template_arguments(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        is_pair = bool(equals) and name.isidentifier()
        try:
            parsed = json.loads((value.lower() if value.lower() in ("true", "false") else value) if is_pair else text)
        except (ValueError, RecursionError):
            parsed = value if is_pair else None
        if not is_pair and not isinstance(parsed, dict):
            raise click.BadParameter('write KEY=VALUE, or a JSON object such as {"enable_thinking": false}.')
        arguments |= {name: parsed} if is_pair else parsed
    return arguments


PROMPTS_HELP = "A file of prompts, as JSON Lines, JSON, CSV, Parquet or text."
as_json = option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
times = group(
    option("--draft-ms", type=float, help="Milliseconds for one drafter pass. It replaces the profile's."),
    option("--target-ms", type=float, help="The target's milliseconds a token. With --draft-ms, no profile is needed."),
)
_HARDWARE_HELP = "A TOML file, or a profile or a device that `simlab hardware` lists."
one_profile = group(option("--hardware", metavar="PROFILE", help=_HARDWARE_HELP), times)
hardwares = option("--hardware", multiple=True, metavar="PROFILE", help=f"{_HARDWARE_HELP} Repeatable.")
profiles = group(hardwares, times)
drafter = shared("drafter")
schedule = group(shared("schedule"), shared("cache_reuse"))
engine, context = shared("engine"), shared("context")
pricing = group(context, shared("verification"), shared("with_prefill"), shared("shuffle"), shared("seed"))
batch_size = shared("batch_size")
batch_sizes = numbers(
    int, "--batch-size", default=["1"], help="How many requests decode together. Several are written 1/8/32."
)
loads = group(
    numbers(int, "--concurrency", help="How many requests are kept in flight, as in 8 or 1/8/32."),
    numbers(float, "--rate", help="Requests a second, arriving at random, as in 2 or 1/2/4."),
    option(
        "--max-batch", type=int, help="The most requests that run at once. By default the concurrency, or else 256."
    ),
    option("--prefill-chunk", type=int, help="The most prompt tokens in a step. By default there is no limit."),
    option(
        "--cache-tokens", type=int, help="The tokens that the cache holds with no drafter. By default it never fills."
    ),
    option(
        "--traffic",
        multiple=True,
        metavar="URL|PAGE",
        help="Take the lengths, the cache and the load from a server's /metrics, or from one or two saved pages.",
    ),
)
interpreted = shared("compiled")
loading = group(
    option("--dtype", default="auto", help="The precision: float32, bfloat16 or float16. auto keeps the checkpoint's."),
    option(
        "--device",
        default="auto",
        help="Where the models run: cpu, mps, cuda:N, or cuda for as many GPUs as a model needs.",
    ),
)
prompt_reading = group(
    option("--field", help="The field or column of the prompts' file that holds the prompt."),
    option(
        "--template",
        callback=_template,
        help="Text to put each prompt in, at {prompt} or another field's name. It may be a file.",
    ),
    option("--limit", type=click.IntRange(1, 10**12), metavar="N", help="Use the first N prompts."),
    option(
        "--chat/--no-chat",
        "--chat-template/--no-chat-template",
        default=None,
        help="Whether to apply the model's chat template. By default it is applied if there is one.",
    ),
    option(
        "--chat-template-kwargs",
        multiple=True,
        callback=_template_arguments,
        metavar="KEY=VALUE",
        help="A value for the chat template, as in enable_thinking=false, or a JSON object. Repeatable.",
    ),
)
target_sampling = group(
    option("--temperature", default=0.0, help="The target's sampling temperature. 0 is greedy decoding."),
    option("--top-p", default=1.0, help="Sample from the likeliest tokens that make up this probability."),
    option("--top-k", default=0, help="Sample from this many of the likeliest tokens. 0 keeps them all."),
    option("--seed", default=0, help="The seed for sampling."),
)
sampling = group(
    target_sampling,
    option(
        "--draft-sampling",
        type=click.Choice(["sample", "greedy"]),
        help="How the drafter picks its tokens when the target samples. By default it samples if it can.",
    ),
)
blocks = group(
    numbers(
        int,
        "--block-size",
        help="The tokens in a block drafter's block: by default 32, or a head's own. A head takes several.",
    ),
    option("--sub-block-size", default=8, help="The tokens of a block that a diffusion drafter works on at once."),
)
keep_top = option(
    "--keep-top", default=0, metavar="N", help="Also keep the drafter's N likeliest tokens, with their probabilities."
)
functions = group(
    option(
        "--draft-logits", metavar="FILE.py:NAME", help="Your function from the drafter's logits to those to draft from."
    ),
    option("--signals", metavar="FILE.py:NAME", help="Your function from the drafter's hidden state to named signals."),
)
unmask_threshold = option(
    "--unmask-threshold", default=0.05, help="A diffusion drafter unmasks the tokens that are likelier than this."
)
drafter_model = option(
    "--drafter-model", help="The drafter's name or file, to write into the settings that are printed."
)
api_key_env = option(
    "--api-key-env", metavar="VARIABLE", help="The environment variable that holds the key of a running server."
)

# These are llama-server's commonest flags, each with its argument's name and what it counts.
SERVER_FLAGS = {
    "-ngl": ("gpu_layers", "layers on the GPU"),
    "-c": ("context_size", "tokens of context"),
    "-t": ("threads", "threads"),
}
server = group(
    option(
        "--llamacpp",
        metavar="DIR",
        help="The folder of llama-server, for GGUF files. By default it is found on the PATH.",
    ),
    *(
        option(flag, name, metavar="N", help=f"Passed to llama-server as its number of {counted}.")
        for flag, (name, counted) in SERVER_FLAGS.items()
    ),
    click.argument("server_flags", nargs=-1, metavar="[-- SERVER_FLAGS]"),
)


def with_server_flags(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with all of llama-server's flags as one. Its options that are not given are left out."""
    rest, words = dict(arguments), []
    for flag, (name, _) in SERVER_FLAGS.items():
        if value := rest.pop(name, None):
            words += [flag, value]
    rest["server_flags"] = [*words, *arguments.get("server_flags", ())]
    return {name: value for name, value in rest.items() if value or name not in ("llamacpp", "server_flags")}


def uses_gguf(arguments: dict[str, Any]) -> bool:
    """Return whether the models are GGUF files. If they are not, refuse llama-server's options."""
    from simlab.engines.llamacpp.gguf import is_gguf

    if is_gguf(arguments.get("target")) or is_gguf(arguments.get("drafter")):
        return True
    if extra := ["--llamacpp"] if "llamacpp" in arguments else arguments.get("server_flags"):
        raise click.UsageError(f"Got the extra argument {extra[0]}. llama-server's options go with GGUF files alone.")
    return False


def taken_by(function: Callable[..., Any], arguments: dict[str, Any], subject: str) -> dict[str, Any]:
    """Return the arguments that this function takes. Refuse any other that the user gave, as not for `subject`."""
    known = inspect.signature(function).parameters
    for name in given(arguments):
        if name not in known:
            raise click.UsageError(f"{flag_of(name)} does not go with {subject}.")
    return {name: value for name, value in arguments.items() if name in known}


def for_gguf(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    return taken_by(function, arguments, "GGUF files")
