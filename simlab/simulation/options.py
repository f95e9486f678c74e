"""The options that replay, sweeps, reports and recommendations share.

This is their one definition: the command line's flags and an experiment's keys are made from these fields.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

from simlab.core.errors import SimlabError, one_of, public
from simlab.core.limits import MAX_BATCH_SIZE, MAX_PROMPT_TOKENS, check_range
from simlab.engines import BUILT_IN_ENGINES

if TYPE_CHECKING:
    import numpy as np

    from simlab.drafters.specs import DrafterLike
    from simlab.engines.base import Engine

_VERIFICATIONS = ("padded", "ragged")


def _option(default: Any, help: str, *, off: str = "", choices: Collection[str] | None = None, kind: type = str) -> Any:
    """Declare an option. `off` is the flag that turns it off, and `kind` its type where the default is None."""
    kind = kind if default is None else type(default)
    return field(default=default, metadata={"help": help, "off": off, "choices": choices, "kind": kind})


@public
@dataclass(frozen=True)
class Options:
    """The keyword arguments of `replay`, `sweep` and the functions built on them."""

    drafter: "DrafterLike" = _option(
        None, "Replay another drafter, such as lookup, ngram-mod+recorded, my.py:Name or recorded:width=4."
    )
    schedule: str = _option(
        "sequential",
        "With async, the drafter works on a second device while the target verifies.",
        choices=("sequential", "async"),
    )
    cache_reuse: bool = _option(True, "Whether a block drafter keeps its cache between rounds.", off="no-cache-reuse")
    batch_size: int = _option(1, "How many requests decode together.")
    verification: str | None = _option(
        None,
        "Whether a batch's drafts are padded to the longest, or verified as they are. By default, as the --engine "
        "does it, or else padded.",
        choices=_VERIFICATIONS,
    )
    with_prefill: bool = _option(False, "Count the pass over the prompt in times and speedups.")
    compiled: bool = _option(
        True, "Whether a policy may be compiled. A debugger can enter only an interpreted one.", off="interpreted"
    )
    seed: int = _option(0, "The seed for intervals, estimates, folds and a policy's random numbers.")
    shuffle: bool = _option(False, "Replay the requests in a random order, drawn from the seed.")
    engine: str | None = _option(
        None, "Replay this engine's own rounds, so that the counts are those that it shows.", choices=BUILT_IN_ENGINES
    )
    context: int | None = _option(None, "Price each request as if its prompt had this many tokens.", kind=int)
    acceptance: float | None = _option(
        None, "Estimate the recorded drafter as if this share of its drafts were accepted at k=1.", kind=float
    )

    def __post_init__(self) -> None:
        check_range("--batch-size", self.batch_size, 1, MAX_BATCH_SIZE)
        check_range("--seed", self.seed, 0, 2**32)
        if self.verification is not None:
            one_of("verification", self.verification, _VERIFICATIONS)
        if self.context is not None:
            check_range("--context", self.context, 1, MAX_PROMPT_TOKENS)
        if self.acceptance is not None and not (isinstance(self.acceptance, Real) and 0 <= self.acceptance <= 1):
            raise SimlabError(f"--acceptance is one share from 0 to 1, such as 0.8, but is {self.acceptance!r:.40}.")
        if not self.can_batch and self.batch_size > 1:
            raise SimlabError(f"{self.engine} speculates for one request at a time. Leave out --batch-size.")

    @property
    def named_engine(self) -> "Engine | None":
        if self.engine is None:
            return None
        from simlab.engines.base import ENGINES  # The engines' log readers would slow the start of every replay.

        if not (engine := ENGINES.named(self.engine)).replayed:
            raise SimlabError(
                f"simlab cannot replay {engine.name}'s rounds. Time one run with speculation and one without, and "
                f"`simlab advise RUN_LOG --baseline PLAIN_LOG --engine {engine.name}` gives its setting."
            )
        return engine

    @property
    def can_batch(self) -> bool:
        return self.named_engine is None or self.named_engine.batches

    @property
    def is_ragged(self) -> bool:
        """Whether a batch's drafts are verified as they are, with no padding."""
        engine = self.named_engine
        return (self.verification or (engine and engine.rounds.verification)) == "ragged"

    def priced_prompts(self, prompt_tokens: "np.ndarray") -> "np.ndarray":
        """Return the lengths at which prompts of these lengths are priced."""
        return prompt_tokens if self.context is None else prompt_tokens * 0 + self.context
