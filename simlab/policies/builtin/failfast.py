"""FailFast's published rule. The figures of its own code can differ, as far as its script and a third party's copy of
its modified `modeling.py` show. That code:

- stops on the confidence of every position that is still masked, even beyond the tokens that are being drafted;
- applies the cap to that list of confidences, and not to the draft;
- cuts neither drafts nor the output at the budget or at an EOS;
- does not prefill a context of exactly one block, and after a cache pass over one block uses a stale cache;
- takes verifying to cost the same at any length.
"""

from simlab.policies.base import CONTINUE, REUSE, STOP, Draft, Ladder, Policy, Rung, confidence_of
from simlab.policies.fields import length_param, param, scratch


class FailFast(Policy):
    """Draft a chunk at a time, and stop after a chunk that holds a confidence below the threshold."""

    name = "failfast"
    source = "FailFast's published rule (ruipeterpan/failfast)"
    grid = "threshold=0.1..0.7..0.1,step=2/5/10"

    threshold: float = param(0.4, "least confidence to go on", 0, 1)
    step: int = length_param(10, "tokens a chunk")
    max: int = length_param(60, "longest draft, but for a reused tail")
    reuse: int = param(0, "1 appends the last rejected draft's tail where it fits", 0, 1)
    unsure: bool = scratch(False)

    @property
    def _reuses(self) -> bool:
        return bool(self.reuse)

    @property
    def _rung(self) -> Rung | None:
        return None if self.reuse else Rung(Ladder(confidence_of, step=self.step), self.threshold)

    def stop(self, draft: Draft) -> int:
        if draft.confidence < self.threshold:
            self.unsure = True
        if self.unsure and (draft.length % self.step == 0 or draft.length == self.max):
            return REUSE if self.reuse else STOP
        return CONTINUE
