"""The measurement that would close an open verdict, as a command for each engine."""

from typing import NamedTuple

from simlab.engines import shell
from simlab.engines.base import Drafting
from simlab.engines.llamacpp.gguf import is_gguf
from simlab.hardware.profile import short_name
from simlab.hardware.shapes.head import TARGET_MTP
from simlab.hardware.target_passes import Conditions

_OUT = ("--out", "machine.toml")
_LONG_CONTEXT = 1024  # A shorter context needs no flag.
_PORTS = {"vllm": 8000, "sglang": 30000, "mlx": 8080}  # Each engine's server usually listens here.


class NextStep(NamedTuple):
    command: str
    then: str = "Then ask again with --hardware machine.toml."  # This says what to do with the command and its result.


def _gguf(model: str) -> str:
    return model if is_gguf(model) or model == TARGET_MTP else f"{short_name(model)}.gguf"


def _on_server(conditions: Conditions, method: str, flags: str, load: list[object]) -> NextStep:
    """Return the command that times a running server's rounds. mlx-lm takes a draft length with each request."""
    port, again = _PORTS[conditions.engine or ""], NextStep._field_defaults["then"]
    first, second = (f"http://127.0.0.1:{number}" for number in (port, port + 1))
    words = ["simlab", "profile", "--target", first, "--drafter"]
    if conditions.engine == "mlx":
        return NextStep(shell.join([*words, "served", *load, *_OUT]), f"Start that server with {flags}. {again}")
    return NextStep(
        shell.join([*words, second, "--method", method, *load, *_OUT]),
        f"The first address is a plain server, and the second one that has {flags}. With room for only one, run it "
        f"with no --drafter or --method, and after a restart with --drafter served --hardware machine.toml. {again}",
    )


def next_step(conditions: Conditions, drafting: Drafting, flags: str) -> NextStep:
    """Return the command that times rounds under these conditions. `flags` run the setting that looks best."""
    target, size, context = conditions.target or "TARGET", conditions.batch_size, max(round(conditions.context), 1)
    load: list[object] = ["--batch-sizes", size] if size > 1 else []
    load += ["--context", context] if context > _LONG_CONTEXT else []
    if conditions.engine in _PORTS:
        return _on_server(conditions, drafting.method, flags, load)
    drafter = drafting.model_to_load or (TARGET_MTP if drafting.method == TARGET_MTP else None)
    if conditions.engine == "llamacpp":
        target, drafter = _gguf(target), drafter and _gguf(drafter)
        if size > 1:
            sizes = ",".join(str(size * width) for width in (1, 2, 4, 8))
            return NextStep(
                shell.join(["llama-batched-bench", "-m", target, "-npp", context, "-ntg", 32, "-npl", f"1,{sizes}"]),
                "Run it for the drafter too, and give both to `simlab profile`, as --from-bench and --draft-bench.",
            )
    words: list[object] = ["simlab", "profile", "--target", target, *(["--drafter", drafter] if drafter else [])]
    return NextStep(shell.join([*words, *load, *_OUT]))
