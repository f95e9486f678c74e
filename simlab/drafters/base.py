"""The drafter interface. Each kind of drafter is a subclass of `Drafter`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from simlab.core.notes import Note
from simlab.drafters.methods import Cost, Method
from simlab.drafters.table import DraftTable
from simlab.policies import Setting
from simlab.policies.builtin.tree import Tree
from simlab.policies.traits import traits
from simlab.traces import Header, RowGroup
from simlab.traces.forms import form_of
from simlab.traces.tree_shape import TreeShape


class Proposal(NamedTuple):
    """One drafted token."""

    token: int
    signals: dict[str, Any]
    probs: Any = None  # The token was sampled from this torch tensor, which is None if the token was certain.


class Proposer:
    """A proposer makes one request's drafts, a token at a time. The base class proposes nothing: plain decoding."""

    passes = 0  # The drafter's model has made this many passes so far.
    ends_at_eos = True  # If true, a drafted EOS ends the draft.

    def prefill(self, prompt: list[int]) -> None:
        """Read the prompt. This work is timed apart from the rounds."""

    def look(self, sequence: list[int]) -> dict[str, float] | None:
        """Start a round that has room for a draft. Return the signals of the whole draft, or None for no draft."""
        return {}

    def propose(self, sequence: list[int], wanted: tuple[str, ...]) -> Iterator[Proposal]:
        """Yield the tokens after `sequence`, each with the `wanted` signals, and compute each only as it is taken."""
        return iter(())

    def verified(self, drafted: int, accepted: int, emitted: int) -> None:
        """Learn from the verification of the draft. This is called only if the policy took some of the draft."""

    def finish(self, sequence: list[int]) -> None:
        """End the request, whose prompt and output are `sequence`."""


MATCH_LENGTH = "match_length"  # This signal of a copied draft says how many of the last tokens were found earlier.


def spec_text(name: str, options: Mapping[str, Any]) -> str:
    values = ",".join(f"{key}={value}" for key, value in options.items())
    return f"{name}:{values}" if values else name


class DrafterTraits(NamedTuple):
    """What is known of a drafter's drafts. The defaults are those of a drafter that has no model."""

    model: str | None = None  # This names the model that was recorded.
    is_label: bool = False  # No engine can load that name, as the model was in memory or was changed.
    vocab_sizes: tuple[int, int] | None = None  # These are the target's and the model's, padding included.
    depth: int | None = None  # Drafts are known up to this length.
    longest: int | None = None  # The drafter's options allow no longer draft.
    engine_length: int | None = None  # An engine can give the drafter only this length without changing its drafts.
    sampled: bool = False  # The drafts are drawn at random.
    has_tokens: bool = True  # The token ids of the drafts are known.
    is_log: bool = False  # The drafter is known only from one run's rounds, so other policies are estimated.
    right_by_position: bool = False  # The drafter is right or wrong at a position whichever round gets there.
    drafts_first_token: bool = True  # The drafter offers a draft in a request's first round.
    trees: tuple[TreeShape, ...] | None = None  # These shapes were recorded. None means that it cannot grow trees.
    own_signals: tuple[str, ...] = ()  # A function of the user's gave these signals, at a cost of its own.
    tree: Tree | None = None  # The drafter drafts this tree in every round, in place of a chain.

    @property
    def is_draft_model(self) -> bool:
        """Whether the drafter is a recording of an autoregressive model."""
        return self.right_by_position and not self.is_log


class Drafter:
    """A source of drafts. One that needs no recording is a frozen dataclass, whose fields are its options.

    A subclass sets `name` and `method`, and defines `proposer`. That is enough to replay it and to run it live.
    Defining `table` makes replay faster, and lets the oracle plan. For a shorter way, see `simlab.drafters.user`.
    """

    name: ClassVar[str]  # Specs use this name.
    method: Method
    draft_signals: ClassVar[tuple[str, ...]] = ()  # These of its `signals` hold for a whole draft.

    @cached_property
    def traits(self) -> DrafterTraits:
        return DrafterTraits()

    @property
    def options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self)} if is_dataclass(self) else {}

    @property
    def spec(self) -> str:
        """The text that names the drafter with its options, as in `lookup:ngram=3`."""
        return spec_text(self.name, self.options)

    @property
    def cost(self) -> Cost:
        return self.method.cost

    @property
    def signals(self) -> Mapping[str, int]:
        """The signals that a policy can read, each with its count of numbers for a token, or 0 for a scalar."""
        return dict.fromkeys(self.draft_signals, 0)

    @property
    def has_table(self) -> bool:
        """Whether the drafts are known before replay. If not, the drafter is asked as each round begins."""
        return type(self).table is not Drafter.table

    @property
    def remembers(self) -> bool:
        """Whether one request may change the drafts for a later one."""
        return False

    @classmethod
    def search_grid(cls, given: dict[str, str]) -> dict[str, str]:
        """Return the values that `recommend` tries for each option that is not among those `given`."""
        return {}

    def proposer(self, eos: list[int]) -> Proposer:
        """Return a Proposer for one request."""
        raise NotImplementedError

    def new_memory(self, setting: Setting) -> Any:
        """Return what the drafter keeps from request to request, as it stands before the first."""
        return None

    def proposer_with(self, memory: Any, eos: list[int]) -> Proposer:
        """Return a Proposer for the next request, which may change `memory`."""
        return self.proposer(eos)

    def columns(self, header: Header, signals: Iterable[str]) -> list[str]:
        """Return the columns of the trace that the draft table and these signals come from."""
        return form_of(header).request_columns

    def table(self, row_group: RowGroup) -> DraftTable:
        """Return the draft from every output position. A draft must depend on nothing but the tokens before it."""
        raise NotImplementedError

    def signal(self, row_group: RowGroup, name: str) -> np.ndarray:
        """Return a signal for each token of the draft table, or one of the `draft_signals` for each position."""
        raise NotImplementedError

    def refusal(self, setting: Setting) -> str | None:
        """Say why the drafter cannot answer this setting, or return None if it can."""
        needs = traits(setting)
        if needs.planned and not self.has_table:
            return (
                f"the oracle plans from one draft for each position, and those of '{self.spec}' are known only as "
                "the rounds are run."
            )
        for name in needs.signals:
            if name not in self.signals:
                return f"it lacks the signal '{name}'. {self._how_to_get(name)}"
        if (needs.reads_tokens or needs.reuses) and not self.traits.has_tokens:
            return "it lacks the draft tokens from each position."
        return None

    def estimates(self, setting: Setting) -> bool:
        """Say whether the drafts under this setting are partly guessed, and not all recorded."""
        return False

    def how_to_deepen(self, depth: int) -> str:
        """Say how to get a trace that answers drafts of this length."""
        return f"record again with --depth {depth}"

    def _how_to_get(self, signal: str) -> str:
        """Say what the user can do about a signal that the drafter lacks."""
        return f"A drafter of kind '{self.name}' has none. Use static, heuristic or oracle, or record a full trace."

    def caveats(self, settings: list[Setting]) -> list[str]:
        """Return what a reader should know about these settings' results, as plain texts or as notes."""
        if not self.remembers:
            return []
        text = (
            f"'{self.name}' remembers earlier requests. It starts empty and meets them one at a time, in the trace's "
            "order, so another order, or a server that is already warm, gives other figures."
        )
        return [Note("drafter-remembers", text, self.spec)]

    def engine_options(self, engine: str) -> dict[str, Any]:
        """Return the drafter's options under that engine's names, or refuse those that the engine cannot run."""
        return {}
