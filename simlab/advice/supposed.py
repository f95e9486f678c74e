"""A drafter's speedups from an acceptance that is supposed, and the conditions under which its gain ends."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from simlab.advice.closed_form import plain_step_ms, profile_pricing, with_rereads
from simlab.advice.curve import Curve
from simlab.advice.fitting import AcceptanceFit, Band
from simlab.advice.forecast import priors_for
from simlab.advice.published import Expected, shifted
from simlab.core.metrics import SPEEDUPS
from simlab.engines.figures import run_from_figures
from simlab.hardware.profile import Profile
from simlab.hardware.target_passes import Conditions

BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
CONTEXTS = tuple(2**power for power in range(9, 19))


@dataclass(eq=False)
class SupposedCurve(Curve):
    """The curve that `advise` draws through these runs, where their acceptance is itself in doubt."""

    doubt: float = 0.0  # The logit of the acceptance rate may be off by this much.
    like: "SupposedCurve | None" = None  # This curve has the same acceptance, which need not be fitted again.

    @cached_property
    def acceptance(self) -> AcceptanceFit:
        if self.like:
            fit, at = self.like.acceptance, self.lengths - 1
            return fit._replace(accepted=Band(*np.array(fit.accepted)[:, at]), whole_share=fit.whole_share[at])
        fit, k = super().acceptance, self.lengths
        if not self.doubt:
            return fit
        value, low, high = fit.accepted
        return fit._replace(accepted=Band(value, k * shifted(low / k, -self.doubt), k * shifted(high / k, self.doubt)))


@dataclass(eq=False)
class Supposition:
    """One drafter on one profile, with the acceptance that it is taken to have."""

    profile: Profile
    conditions: Conditions
    method: str | None
    acceptance: Expected
    max_k: int

    def _priced(self, curve: SupposedCurve, conditions: Conditions, **changes: Any) -> SupposedCurve:
        pricing = profile_pricing(self.profile, conditions, self.method)
        pricing = with_rereads(pricing, self.profile, conditions, self.method)
        return replace(curve, plain_ms=plain_step_ms(self.profile, conditions), pricing=pricing, **changes)

    @cached_property
    def curve(self) -> SupposedCurve:
        runs = [run_from_figures("--acceptance", k, acceptance_rate=rate) for k, rate in self.acceptance.rates.items()]
        lengths, priors = np.arange(1, self.max_k + 1), priors_for(self.method, self.conditions.engine)
        return self._priced(SupposedCurve(runs, lengths, priors, doubt=self.acceptance.doubt), self.conditions)

    def at(self, k: int, **conditions: Any) -> dict[str, float]:
        """Return the speedup of drafts of k tokens, with its range, under other conditions."""
        curve = self._priced(self.curve, self.conditions._replace(**conditions), lengths=np.array([k]), like=self.curve)
        return {name: end.item() for name, end in zip(SPEEDUPS, curve.speedup)}

    def by_batch_size(self, k: int) -> list[dict[str, Any]]:
        sizes = sorted({*BATCH_SIZES, self.conditions.batch_size})
        return [{"batch_size": size} | self.at(k, batch_size=size) for size in sizes]

    def by_context(self, k: int, longest: int) -> list[dict[str, Any]]:
        now = round(self.conditions.context or self.profile.context_tokens) or CONTEXTS[0]
        contexts = sorted({now, *(min(tokens, longest) for tokens in CONTEXTS)})
        return [{"context": tokens} | self.at(k, context=tokens, context_given=True) for tokens in contexts]

    def acceptance_matters_most(self, k: int) -> bool:
        """Return whether the acceptance widens the range at this length more than the times do."""
        tokens, (_, least, most) = self.curve.tokens, self.curve._priced
        return tokens.high[k - 1] / tokens.low[k - 1] > most[k - 1] / least[k - 1]


def gain_ends(rows: list[dict[str, Any]], key: str, start: float) -> dict[str, Any]:
    """Return the first `key` from `start` on at which the speedup is 1 or less, and the same for its range's ends.

    Each is None where the gain lasts through all the rows.
    """
    ends = {name: [row[key] for row in rows if row[key] >= start and row[name] <= 1] for name in SPEEDUPS}
    return {key + name.removeprefix("speedup"): min(sizes, default=None) for name, sizes in ends.items()}
