"""llama.cpp's part of `tune`: GGUF files, which simlab serves itself, and the settings that llama-server has."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from simlab.advice.tuning.search import best_row, replayed
from simlab.advice.tuning.setup import (
    Clock,
    EngineSetup,
    Finalist,
    Replays,
    Source,
    Unrecorded,
    journaled,
    mean_context,
)
from simlab.core.notes import Note
from simlab.core.prompts import Prompt
from simlab.drafters.specs import RECORDED, drafter_grid, spec_of
from simlab.engines.llamacpp import ENGINE
from simlab.engines.llamacpp.models import GgufServer, Models
from simlab.engines.profiling.from_server import ROOM_TOKENS, measure_server
from simlab.engines.remote.streams import timed_together
from simlab.hardware.profile import make_profile
from simlab.policies.specs import parse_policy
from simlab.recording.from_gguf import GgufRecording
from simlab.recording.journal import Journal
from simlab.recording.plan import Item
from simlab.recording.workload import Workload

NGRAMS = ("ngram-simple", "ngram-map-k", "ngram-mod")  # llama.cpp asks them in this order.
_WHOLE = 64  # No n-gram drafter's usual settings offer a longer draft.
_P_MINS = "0..0.9..0.1"
_STACKED_CAPS = (1, 2, 3, 4, 5, 7, 11, 15)
_DEPTH = 16  # This is the usual longest draft, of a draft model or a head.
_LIKE_CONTEXT_TOKENS = 256  # A resumed run keeps its profile while the mean context stays in one such step.


class LlamaCppSetup(EngineSetup):
    engine, program = ENGINE, "llama-server"

    def __init__(
        self,
        models: Models,
        workload: Workload,
        depth: int | None = None,
        show: bool = False,
        deadline_s: float = math.inf,
    ) -> None:
        super().__init__(workload, deadline_s)
        self.models, self._show = models, show
        self._recording = GgufRecording(models, workload, depth or _DEPTH, show, deadline_s)
        if models.has_head:
            self.heads.append(Unrecorded("head", models.drafting, _DEPTH))
        if models.method is None and models.target.has_mtp:
            text = f"{models.target.name} holds MTP layers, which --drafter mtp would try."
            self.notes.append(Note("mtp-untried", text))

    def journal(self, folder: Path) -> Journal:
        return self._recording.journal(folder)

    def sources(self, journal: Journal, prompts: list[Prompt], repeats: int, clock: Clock) -> list[Source]:
        models, recording = self.models, self._recording
        models.check_pair(self.deadline_s)
        enough_s = clock.end_s("target" if models.has_draft_model else "drafter")
        recording.outputs(journal, prompts, enough_s=enough_s, least=2, least_room=ROOM_TOKENS)
        recording.drafts(journal, clock.end_s("drafter"), least=2)
        self.start_s, context = recording.start_s, mean_context(recording.items)
        clock.tell("Measuring what a round costs.")
        times: dict[str, Any] = {"show": self._show, "enough_s": clock.end_s("profile"), "deadline_s": self.deadline_s}

        def measure() -> dict[str, Any]:
            return measure_server(models, context=context, repeats=repeats, **times).model_dump()

        fields = journaled(journal, ["profile", context // _LIKE_CONTEXT_TOKENS, repeats], measure)
        file = str(models.drafter.path) if models.drafter else None
        return [Source(recording.trace(journal, "trace"), make_profile(fields, "The server's profile"), file)]

    def explore(self, search: Replays) -> None:
        """Stacks on the model are left out once the search's time has passed."""
        ngrams = [name for name in NGRAMS if name in self.models.build.spec_types]
        grids = ([spec_of(one) for one in drafter_grid(name, search=True)] for name in ngrams)
        each = [search.add("n-grams", grid, [f"static:k={_WHOLE}"]).query("drafted > 0") for grid in grids]
        each = [rows for rows in each if len(rows)]  # A drafter that never drafts adds nothing to a stack.
        alone = [best_row(rows)["drafter"] for rows in each]
        if stacks := ["+".join(some) for size in (2, 3) for some in itertools.combinations(alone, size)]:
            search.add("n-grams", stacks, [f"static:k={_WHOLE}"])
        if self.models.has_draft_model:
            depth = self._recording.depth
            search.add("draft model", [RECORDED], [f"llamacpp:max=1..{depth},p_min=0"])
            cut = f"llamacpp:max=1..{depth},p_min=0.05..0.95..0.05"
            search.add("draft model, cut short", [RECORDED], [cut, f"{cut.replace('max=1..', 'max=2..')},min=2"])
            for rows in each:
                if search.has_time():
                    self._stack_on_the_model(search, list(rows["drafter"]))

    def _stack_on_the_model(self, search: Replays, grid: list[str]) -> None:
        """Replay each n-gram setting before the model at its best, and then the model's settings behind the winner."""
        kind, depth = "n-grams, then the draft model", self._recording.depth
        alone = parse_policy(best_row(search.rows[search.rows["drafter"] == RECORDED])["policy"]).values
        behind, policy = f"{RECORDED}:max={alone['max']}", f"llamacpp:max={_WHOLE},p_min="
        first = best_row(search.add(kind, [f"{spec}+{behind}" for spec in grid], [f"{policy}{alone['p_min']}"]))
        caps = sorted({min(cap, depth) for cap in (*_STACKED_CAPS, depth)})
        search.add(
            kind, [first["drafter"].replace(behind, f"{RECORDED}:max={cap}") for cap in caps], [policy + _P_MINS]
        )

    def rivals(self, search: Replays) -> list[Finalist]:
        """Return what the server does when given only the drafter. With no drafter, that is its usual n-grams."""
        models, kind, default = self.models, "llama.cpp's defaults", self.models.build.default
        if models.method is None:
            values = {name: default(f"--spec-ngram-mod-n-{name}") for name in ("match", "min", "max")}
            settings, policy = "--spec-type ngram-mod", f"static:k={values['max'] or 1:g}"
            drafter = "ngram-mod:" + ",".join(f"{name}={value or 0:g}" for name, value in values.items())
        else:
            values = {name: default(f"--spec-draft-{name}") for name in ("n-max", "n-min", "p-min")}
            settings, drafter = models.settings_at(1).partition(" --spec-draft-n-max")[0], RECORDED
            policy = "llamacpp:max={:g},min={:g},p_min={:g}".format(*(value or 0 for value in values.values()))
        too_deep = models.has_draft_model and (values["n-max"] or 0) > self._recording.depth
        if models.has_head or too_deep or None in values.values():
            return [Finalist(kind, settings)]
        speedup = float(replayed(self, search.sources[0], [drafter], [policy])["speedup"][0])
        return [Finalist(kind, settings, speedup, drafter, policy)]

    def lacks(self, settings: str) -> bool:
        return bool(self.models.build.lacks(settings))

    def _run(self, settings: str, items: Sequence[Item], ask: Callable[[GgufServer, Item], Any]) -> list[Any]:
        with self.models.serve(settings, self.deadline_s) as server:
            server.complete(items[0].prompt[:1], 4, False, ignore_eos=True)  # The first passes are slow.
            return [ask(server, item) for item in items]

    def totals(self, settings: str, items: Sequence[Item]) -> list[list[float]]:
        def ask(server: GgufServer, item: Item) -> list[float]:
            fields = self.workload.request_fields(item.id)
            reply = server.complete(item.prompt, self.workload.budget, False, **fields)
            prompt_ms = server.figure(reply.fields, "timings", "prompt_ms")
            return [*server.timing(reply), reply.tokens == item.output, prompt_ms]

        return self._run(settings, items, ask)

    def rounds(self, settings: str, items: Sequence[Item]) -> list[Sequence[Sequence[float]]]:
        def ask(server: GgufServer, item: Item) -> Any:
            fields = self.workload.request_fields(item.id)
            [timed] = timed_together(server, [item.prompt], self.workload.budget, False, **fields)
            return [(step.drafted, step.tokens - 1, step.ms) for step in timed.steps]

        return self._run(settings, items, ask)

    def command(self, settings: str) -> str:
        return self.models.command(settings)

    def arguments(self) -> list[object]:
        drafter = self.models.drafter.path if self.models.drafter else self.models.method
        return ["--target", self.models.target.path, *(["--drafter", drafter] if drafter else [])]
