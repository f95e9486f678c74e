"""Records GGUF files through llama-server, with no torch. One model is loaded at a time."""

import math
import time
from pathlib import Path
from typing import Any

from simlab.core.errors import SimlabError, public
from simlab.core.files import PathLike, guarded, reserve
from simlab.core.prompts import Prompt, Prompts
from simlab.engines.llamacpp.build import ServerFlags
from simlab.engines.llamacpp.models import Models, ServerTokenizer
from simlab.recording.journal import Journal, destination
from simlab.recording.plan import origin_of
from simlab.recording.stages import ServerRecording
from simlab.recording.workload import Workload, takes_workload
from simlab.traces import Trace, TraceLike


class GgufRecording(ServerRecording):
    """A recording that starts a server for each stage. A call after `deadline_s`, by `time.monotonic`, fails."""

    def __init__(
        self, models: Models, workload: Workload, depth: int, show: bool, deadline_s: float = math.inf
    ) -> None:
        super().__init__(workload, depth, show)
        self.models, self._deadline_s = models, deadline_s
        self.start_s = 0.0  # The target's server took this long to start.
        self.eos, self.versions = [*models.target.eos], {"llama.cpp": models.build.version}
        self.header |= {"target": models.target.name, "server_flags": models.flags}
        self.header |= {"target_recurrent": models.target.is_recurrent}
        if models.has_draft_model and models.drafter:
            self.header |= {"kind": "autoregressive", "drafter": models.drafter.name, "depth": depth}
            self.header |= {"target_vocab_size": models.target.vocab_size, "rounds_as": "llamacpp"}
            self.header |= {"drafter_vocab_size": models.drafter.vocab_size, "draft_sampling": "greedy"}
            self.header |= {"drafter_recurrent": models.drafter.is_recurrent}

    def journal(self, folder: Path) -> Journal:
        return Journal(folder, self.header | self.models.identity() | self.workload.encoding)

    def outputs(
        self,
        journal: Journal,
        prompts: list[Prompt],
        shard: str | None = None,
        enough_s: float = math.inf,
        least: int = 1,
        least_room: int = 0,
    ) -> None:
        """Record the target. `least_room` is the context, in tokens, that later work needs whatever the prompts."""
        before_s = time.monotonic()
        with self.models.serve(deadline_s=self._deadline_s) as server:
            self.start_s = time.monotonic() - before_s
            tokenizer = ServerTokenizer(server, self.models.target, self.models.flags)
            self.encode(tokenizer, prompts)
            self.keep_shard(shard)
            if (context := tokenizer.server.context_tokens or 0) < least_room:
                raise SimlabError(f"The server's context has {context} tokens. Give -c {least_room} or more.")
            self.check_room(tokenizer.server)
            self.run(journal, "output", self.completing(tokenizer), 1, enough_s, least)

    def saved_outputs(self, journal: Journal, source: TraceLike, shard: str | None) -> None:
        """Take outputs that exist already. The target's server only tokenises."""
        with self.models.serve(deadline_s=self._deadline_s) as server:
            tokenizer = ServerTokenizer(server, self.models.target, self.models.flags)
            work = self.take_completions(tokenizer, source)
            self.keep_shard(shard)
            self.check_room(tokenizer.server)
            self.run(journal, "output", work)

    def drafts(self, journal: Journal, enough_s: float = math.inf, least: int = 1) -> None:
        drafter = self.models.drafter
        if not (drafter and self.models.has_draft_model) or all(journal.has("drafts", item) for item in self.items):
            return
        with self.models.serve_drafter(self._deadline_s) as server:
            self.run(journal, "drafts", self.drafting(ServerTokenizer(server, drafter)), 1, enough_s, least)


@public
@guarded()
@takes_workload
def record_gguf(
    target: PathLike,
    drafter: PathLike | None = None,
    prompts: Prompts | None = None,
    *,
    out: PathLike | None = None,
    completions: TraceLike | None = None,
    llamacpp: PathLike | None = None,
    server_flags: ServerFlags = (),
    depth: int = 32,
    shard: str | None = None,
    progress: bool = False,
    **options: Any,
) -> Trace:
    """Record a target and a draft model as llama.cpp runs them. With `out`, a killed run resumes.

    `llamacpp` is the folder of llama-server, and `server_flags` are passed on to it, such as "-ngl 99 -c 8192".
    """
    workload = Workload(**options)
    if (prompts is None) == (completions is None):
        raise SimlabError("Give --prompts, or else --completions, which holds its own prompts.")
    if target is None:
        raise SimlabError("With GGUF files, give --target too: its tokenizer is needed, though it generates nothing.")
    parsed = [] if prompts is None else workload.read(prompts)
    models = Models(target, drafter, llamacpp, server_flags)
    if models.has_head:
        raise SimlabError(
            f"'{drafter}' is a head, whose drafts llama-server does not show. `simlab tune` times it instead. To "
            "record what it accepts, start llama-server with it, and give --target URL --drafter served."
        )
    recording = GgufRecording(models, workload, depth, progress)
    recording.header |= origin_of(prompts or ())
    with destination(out) as (path, folder):
        reserve(path)
        with recording.journal(folder) as journal:
            models.check_pair()
            if completions is None:
                recording.outputs(journal, parsed, shard)
            else:
                recording.saved_outputs(journal, completions, shard)
            recording.drafts(journal)
            trace = recording.trace(journal, path.name if out is None else str(path))
            if out is not None:
                trace.save(path, keep_old=True)
            journal.discard()
    return trace
