"""The interface by which a drafter that has a model is recognised, checked, recorded, run live and timed."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from simlab.core.limits import MAX_KEPT_TOP, check_range
from simlab.drafters.base import Proposer
from simlab.recording.models.growers import Grower
from simlab.recording.models.model import Model, batched_kernels
from simlab.recording.models.probes import Probe, ProbeKey, ProbeSizes
from simlab.recording.models.readout import Readout, TokenScores, name_of
from simlab.recording.models.sampling import Sampling
from simlab.recording.models.session import Session
from simlab.recording.plan import Item, Plan, Recorded, SupportOf
from simlab.traces.tree_shape import TreeShape

BlockSizes = int | Sequence[int] | None


def as_block_sizes(block_size: BlockSizes) -> tuple[int, ...]:
    if block_size is None:
        return ()
    return tuple(dict.fromkeys(block_size)) if isinstance(block_size, Sequence) else (block_size,)


def made_up_scores(vocab_size: int, hidden_size: int, device: str) -> TokenScores:
    """Return TokenScores of two rows that differ."""
    steps = (torch.arange(2.0 * size, device=device).view(2, size) for size in (vocab_size, hidden_size))
    return TokenScores(*(values.sin() + 0.5 for values in steps))


@dataclass(frozen=True)
class DraftSettings:
    """The options that shape a drafter's proposals, alike in a recording and in a live run."""

    keep_top: int = 0
    block_sizes: tuple[int, ...] = ()  # If this is empty, the kind's default applies.
    sub_block_size: int = 8
    unmask_threshold: float = 0.05
    trees: tuple[TreeShape, ...] = ()  # These shapes are recorded.
    draft_logits: Callable[..., Any] | None = None
    signals: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        check_range("--keep-top", self.keep_top, 0, MAX_KEPT_TOP)


class ModelDrafter(ABC):
    """A drafter's checkpoint, paired with its target. The constructor refuses a mismatch, and loads no weights."""

    kind: ClassVar[str]  # This is the kind of the traces that the drafter records.
    needs_target: ClassVar[bool] = False  # If true, `record` runs the target too, which then stays in memory.
    runs_model: ClassVar[bool] = False  # If true, its weights are those that transformers loads for `model`.
    has_target_tokenizer: ClassVar[bool] = True  # If true, the drafter's tokenizer can stand in for the target's.
    greedy_because: str | None = None  # This says why the drafts cannot be sampled, if they cannot.
    grows_trees = False  # If true, the class defines `grower`, and `record` adds the trees of the settings.
    variant = ""  # This tells apart the traces from one run of the target, as in "unmask0.05".

    def __init__(self, model: Model, target: Model, settings: DraftSettings) -> None:
        self.model, self.target, self.settings = model, target, settings

    @classmethod
    @abstractmethod
    def recognises(cls, model: Model) -> bool:
        """Say whether the checkpoint is of this kind, by its name or its config."""

    @property
    def name(self) -> str:
        """What traces and profiles call the drafter. With a function on its logits, it is another drafter."""
        function = self.settings.draft_logits
        return f"{self.model.name} with {name_of(function)}" if function else self.model.name

    @cached_property
    def readout(self) -> Readout:
        given = self.settings
        return Readout(self.target.vocab_size, given.keep_top, given.draft_logits, given.signals, self.example_scores)

    def example_scores(self) -> TokenScores:
        """Return made-up TokenScores of two rows, with the drafter's sizes. A model's weights need not be loaded."""
        return made_up_scores(self.target.vocab_size, self.model.hidden_size, self.model.device)

    def header_fields(self) -> dict[str, Any]:
        """Return the fields that describe this drafter in a trace's header."""
        fields: dict[str, Any] = {"kind": self.kind, "drafter": self.name, "signals": self.readout.widths}
        if self.name != self.model.source:
            fields["drafter_is_label"] = True
        return fields | {"own_signals": " ".join(self.readout.own_widths)} if self.settings.signals else fields

    def position_limit(self) -> int | None:
        """Return the longest sequence that the drafter was trained for, if it has such a limit."""
        return self.model.position_limit

    def check_length(self, tokens: int, request_id: str) -> None:
        """Refuse a request that may grow longer than the drafter can read."""
        self.model.check_length(tokens, request_id)

    def prepare(self, plan: Plan) -> None:  # noqa: B027
        """Prepare before the target decodes, so that a drafter that `needs_target` can refuse its weights early."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[str, str]]:
        """Load the weights for `record`, and yield the `dtype` and the `device` that they run with."""
        with batched_kernels(self.model):
            yield {"dtype": self.model.loaded_dtype, "device": self.model.device}

    def devices(self) -> set[torch.device]:
        """Return the devices that the drafter computes on, which a timer has to wait for."""
        return self.model.devices

    def weight_bytes(self) -> int:
        return self.model.weight_bytes if self.runs_model else 0

    def keep_room(self) -> None:
        """Have the target, which is to be loaded together with the drafter, leave room for it on a GPU."""
        if self.model.device == self.target.device == "cuda":
            self.target.beside_bytes = max(self.target.beside_bytes, self.weight_bytes())

    def is_offloaded(self) -> bool:
        return self.runs_model and self.model.is_offloaded

    def unload(self) -> None:
        self.model.unload()

    @abstractmethod
    def record(self, items: list[Item], plan: Plan, support_of: SupportOf) -> Recorded:
        """Yield each item, as it is finished, with the drafter's fields of its request in the open form.

        Where drafts are sampled, `support_of` gives the target's distribution at each output position.
        """

    def target_session(self) -> Session:
        """Return the target's session for one live request. A drafter that reads the target's states watches it."""
        return Session(self.target)

    @abstractmethod
    def proposer(self, target: Session, sampling: Sampling, random: np.random.Generator, cache_reuse: bool) -> Proposer:
        """Load the weights, and return a Proposer for the request that `target`, from `target_session`, verifies."""

    def grower(self, target: Session, tokens: int) -> Grower:
        """Return a Grower for up to `tokens` tokens of the request that `target`, from `target_session`, verifies."""
        raise NotImplementedError

    @abstractmethod
    def probes(self, sizes: ProbeSizes) -> dict[ProbeKey, Probe]:
        """Return the work that a profile times. It includes ("drafter", 1, 1), one pass; see `model_probes`."""

    def function_probes(self, tokens: int = 1) -> dict[ProbeKey, Probe]:
        """Return probes of the user's functions, each run for the `tokens` that one pass drafts."""
        readout, given = self.readout, self.settings
        if not (given.draft_logits or given.signals):
            return {}
        scores = TokenScores(*(part[:1] for part in self.example_scores() if part is not None))
        token = scores.logits.argmax(-1)

        def draft_logits() -> None:
            for _ in range(tokens):
                readout.logits(scores.logits)

        def signals() -> None:
            for _ in range(tokens):
                for rows in readout.own_signals(scores, token).values():
                    rows.tolist()

        return {(probe.__name__, 1, 1): probe for probe in (draft_logits, signals) if getattr(given, probe.__name__)}

    def profile_fields(self, median_ms: dict[ProbeKey, float]) -> dict[str, Any]:
        """Return further fields of a measured profile, from the times of the probes that only this kind has."""
        return {}
