"""The function `record`, which needs torch for Hugging Face models but not for GGUF files or a server."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, overload

from simlab.core.errors import public
from simlab.core.files import guarded, reserve
from simlab.core.prompts import Prompts
from simlab.engines.llamacpp.gguf import is_gguf
from simlab.recording.from_gguf import record_gguf
from simlab.recording.from_url import record_server, uses_server
from simlab.recording.plan import Drafters, named_drafters, trace_paths
from simlab.traces import Trace
from simlab.traces.earlier import earlier_trace

if TYPE_CHECKING:
    from simlab.recording.models.model import ModelLike

# These options say how the outputs are made. A further drafter meets the outputs as they are.
_OF_OUTPUTS = ("completions", "field", "template", "limit", "chat", "chat_template_kwargs", "shard")


def recorder_for(target: object, drafter: Drafters) -> Callable[..., Trace] | None:
    """Return the function that records these models through servers, or None if they all run here with torch."""
    drafters = list(named_drafters(drafter).values()) or [drafter]
    if any(uses_server(target, one) for one in drafters):
        return record_server
    return record_gguf if any(map(is_gguf, [target, *drafters])) else None


@guarded()
def _record_each(
    recorder: Callable[..., Trace],
    target: object,
    drafters: dict[str, Any],
    prompts: Prompts | None,
    options: dict[str, Any],
) -> list[Trace]:
    """Record the first drafter as usual, and each further one on the outputs of that trace."""
    paths, traces = trace_paths(options.pop("out", None), drafters), list[Trace]()
    reserve(*paths.values())
    for path in paths.values():
        earlier_trace(path)
    for name, drafter in drafters.items():
        traces.append(recorder(target, drafter, prompts, out=paths.get(name), **options))
        if not paths:
            traces[-1].source = traces[-1].name = name
        prompts = None
        options = {key: value for key, value in options.items() if key not in _OF_OUTPUTS} | {"completions": traces[0]}
    return traces


@overload
def record(
    target: "ModelLike | None", drafter: "ModelLike | None" = None, prompts: Prompts | None = None, **options: Any
) -> Trace: ...
@overload
def record(
    target: "ModelLike | None", drafter: list[Any] | Mapping[str, Any], prompts: Prompts | None = None, **options: Any
) -> list[Trace]: ...
@public
def record(
    target: "ModelLike | None",
    drafter: Drafters = None,
    prompts: Prompts | None = None,
    *,
    unmask_threshold: float = 0.05,
    **options: Any,
) -> Trace | list[Trace]:
    """Record a target and a drafter into a trace. A list or a dictionary of drafters gives a list of traces.

    The target generates once, however many drafters there are. The options are those of `record_thresholds`, of
    `record_gguf` for GGUF files, or of `record_server` for a URL. With `out`, which is a folder for several drafters,
    the result is saved there, and a killed run resumes when it is called again.
    """
    named = named_drafters(drafter)
    if recorder := recorder_for(target, drafter):
        return (
            _record_each(recorder, target, named, prompts, options)
            if named
            else recorder(target, drafter, prompts, **options)
        )
    # The first import says what to install, if torch is missing.
    import simlab.recording.models  # noqa: F401
    from simlab.recording.recorder import record_thresholds

    traces = record_thresholds(target, drafter, prompts, unmask_thresholds=[unmask_threshold], **options)
    return traces if named else traces[0]
