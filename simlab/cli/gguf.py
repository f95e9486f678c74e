"""The options of the commands that may start llama-server."""

import inspect
from collections.abc import Callable
from typing import Any

import click

from simlab.cli import options as o

_COMMONEST = {"-ngl": "gpu_layers", "-c": "context_size", "-t": "threads"}  # llama-server's own flags
_COUNTS = {"-ngl": "layers on the GPU", "-c": "tokens of context", "-t": "threads"}

server = o.group(
    click.option(
        "--llamacpp",
        metavar="DIR",
        help="The folder of llama-server, for GGUF files. By default it is found on the PATH.",
    ),
    *(
        click.option(flag, name, metavar="N", help=f"Passed to llama-server as its number of {_COUNTS[flag]}.")
        for flag, name in _COMMONEST.items()
    ),
    click.argument("server_flags", nargs=-1, metavar="[-- SERVER_FLAGS]"),
)


def gathered(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments with all the server's flags as one. Those of a server that are not given are left out."""
    rest = {name: value for name, value in arguments.items() if name not in _COMMONEST.values()}
    common = [word for flag, name in _COMMONEST.items() if arguments.get(name) for word in (flag, arguments[name])]
    rest["server_flags"] = [*common, *arguments.get("server_flags", ())]
    return {name: value for name, value in rest.items() if value or name not in ("llamacpp", "server_flags")}


def is_meant(arguments: dict[str, Any]) -> bool:
    """Whether the models are GGUF files. Without any, a server's options are refused."""
    from simlab.engines.llamacpp.gguf import is_gguf

    if is_gguf(arguments.get("target")) or is_gguf(arguments.get("drafter")):
        return True
    if extra := ["--llamacpp"] * ("llamacpp" in arguments) or arguments.get("server_flags"):
        raise click.UsageError(f"Got the extra argument {extra[0]}. llama-server's options go with GGUF files alone.")
    return False


def taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that this function has. Any other that the user gave is refused."""
    known = inspect.signature(function).parameters
    for name in o.given(arguments):
        if name not in known:
            raise click.UsageError(f"{o.flag_of(name)} does not go with GGUF files.")
    return {name: value for name, value in arguments.items() if name in known}
