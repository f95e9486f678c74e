"""Writes the engine's flags for a setting that `advise` names."""

from dataclasses import dataclass, field

from simlab.advice.forecast import Variant
from simlab.advice.verdicts import NO_DRAFTER
from simlab.core.errors import SimlabError
from simlab.core.notes import Note
from simlab.drafters.base import Drafter
from simlab.drafters.methods import METHODS
from simlab.engines.base import ENGINES, Drafting, engine_caveats
from simlab.engines.run import Run
from simlab.hardware.profile import Profile


@dataclass
class Flags:
    """Writes flags for the drafter of these runs, and gathers their caveats in `notes`.

    `engine` is empty where nothing names one, and then each server that can run a setting has its own lines. `drafters`
    holds the methods that the user names.
    """

    runs: list[Run]
    engine: str
    model: str | None
    drafters: dict[str, Drafter | None]
    profile: Profile | None
    notes: list[Note] = field(default_factory=list)

    def _drafting(self, variant: Variant) -> Drafting:
        runs = [run for run in self.runs if run.method == variant.method]
        method, named = variant.method or Drafting.method, self.drafters if variant.method in self.drafters else {}
        others = dict.fromkeys((*variant.stacked, *named))
        stacked = [Drafting(name, drafter=self.drafters.get(name)) for name in others if name != method]
        return Drafting(
            method,
            variant.drafter or self.model or next((run.drafter_model for run in runs if run.drafter_model), None),
            self.drafters.get(method),
            stacked=tuple(stacked),
            ngram_sizes=next((run.ngram_sizes for run in runs if run.ngram_sizes), None),
            tree=variant.tree,
            batch_size=max(run.concurrency or 1 for run in self.runs),
        )

    @property
    def for_baseline(self) -> str:
        """The instruction for a plain run, in words that cannot be taken for the advice not to speculate."""
        return f"# For this one run, {ENGINES[self.engine].off if self.engine else 'give no drafter'}."

    def at(self, k: int, variant: Variant) -> str | None:
        """Return the flags for length `k`, where 0 is plain decoding. If there are none, note why and return None."""
        if not k:
            return ENGINES[self.engine].do_not_speculate if self.engine else NO_DRAFTER
        drafting, by_engine, refusals = self._drafting(variant), {}, []
        if unknown := [part.method for part in (drafting, *drafting.stacked) if part.method not in METHODS]:
            text = f"simlab has no flags for '{unknown[0]}'. Keep your own, and change the draft length."
            self.notes.append(Note("no-flags", text))
            return None
        servers = [name for name, engine in ENGINES.items() if engine.batches and engine.replayed]
        for name in [self.engine] if self.engine else servers:
            try:
                flags = ENGINES[name].settings_at(k, drafting, variant.p_min)
                self.notes += engine_caveats(ENGINES[name], drafting, self.profile)
                by_engine[name] = flags
            except SimlabError as refusal:
                refusals.append(f"No flags are given. {refusal}")
        if not by_engine:
            self.notes.append(Note("no-flags", refusals[0]))
            return None
        if variant.method is None:
            text = "Nothing names the drafter, so the flags are a draft model's. --method also gives surer figures."
            self.notes.append(Note("method-assumed", text))
        elif drafting.model is None and any("DRAFTER" in flags for flags in by_engine.values()):
            text = "Nothing names the drafter's model. Put it in place of DRAFTER, or give --drafter-model."
            self.notes.append(Note("drafter-unnamed", text))
        if len(by_engine) == 1:
            return next(iter(by_engine.values()))
        return "\n".join(f"# --engine {name}\n{flags}" for name, flags in by_engine.items())
