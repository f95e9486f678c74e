"""The policy interface. A policy only decides when to stop drafting, from what a live decoder could see."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from simlab.core.errors import SimlabError, Unanswerable, suggest
from simlab.policies.fields import BUFFER_SIZE, Field, checked_value, fields_of, read_fields, value_text
from simlab.policies.fitting import FIT, FitRecord, record_fits
from simlab.policies.inspection import is_built_in


class Ladder(NamedTuple):
    """A rule with no memory, which ends a draft at the policy's `max`, or once its score is below a threshold.

    A draft's score is the least of its tokens' values.
    """

    values: Callable[..., np.ndarray]  # This gives the tokens' values from the signals, which it takes by name.
    multiplies: bool = False  # If true, the score is the product of the values instead.
    step: int = 1  # The score is judged after every so many tokens.
    drops: bool = False  # If true, the token that ends a draft is dropped.


class Rung(NamedTuple):
    ladder: Ladder
    threshold: float


def confidence_of(confidence: np.ndarray) -> np.ndarray:
    return confidence


# `stop` gives one of these answers. False is CONTINUE, and True is STOP.
CONTINUE = 0
STOP = 1  # Keep this token, and end the draft.
DROP = 2  # End the draft without this token. Its pass is still paid for.
REUSE = 3  # Do as STOP does, then append the last rejected draft's tail where it fits.

HOOKS = ("reset", "limit", "stop", "shortest", "update")  # These hooks each concern one request.
BATCH_HOOK, PICK_HOOK = "share_budget", "pick_drafter"  # A policy that defines either of these is interpreted.


class Draft:
    """What a policy sees. Each signal of the newest token is an attribute too.

    The newest token is the last that the drafter made for this request. Before the first, it and its signals are 0.
    """

    start: int  # This many tokens were emitted before this round.
    context: int  # This is `start` plus the prompt's length.
    remaining: int  # The budget lets this round draft at most this many tokens.
    sampled: bool  # If drafts are sampled, dropping a token on its confidence would bias the output.
    length: int  # The draft has this many tokens. In `stop`, that includes the newest.
    token: int  # This is the newest token's id.
    confidence: float  # The drafter gave the newest token this probability.
    accepted: int  # In `update` this counts this round's accepted tokens, and elsewhere the last round's.
    passes: int  # This counts the drafter's passes, for the same round as `accepted`.
    batch_size: int  # This many requests have a round in this step.
    last_batch_size: int  # This counts the last step's requests, with any in prefill; after a pause, this step's.
    draft_ms: float  # This is the time of one drafter pass.
    next_token_ms: float  # One more token takes a pass, or no time for a head that drafts its block at once.
    target_ms: float  # This is the time of one token with no speculation.
    round_ms: np.ndarray  # round_ms[n] is the time of a round that verifies n drafted tokens, less drafter passes.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unanswerable(f"A policy reads '{name}', which this draft does not have. {suggest(name, vars(self))}")


ROUND_FIELDS = ("start", "context", "remaining", "sampled", "length", "accepted", "passes")
COST_FIELDS = ("draft_ms", "next_token_ms", "target_ms", "round_ms")
BATCH_FIELDS = ("batch_size", "last_batch_size")


class Batch(NamedTuple):
    """What `Policy.share_budget` sees: the drafts of one step, with a row for each request, the oldest first.

    A confidence is 1 where no token was drafted. A request that is new has no last round, and so lengths of 0.
    Every other signal of a token is there in the same two forms, as `entropy` and `last_entropy` are. Where no token
    was drafted, an entropy is 0, and a signal of the user's own is NaN.
    """

    lengths: np.ndarray  # Each draft has this many tokens.
    confidence: np.ndarray  # The shape is [requests, the longest of these drafts].
    last_lengths: np.ndarray  # Each request's last round verified this many drafted tokens.
    last_accepted: np.ndarray  # That round accepted this many of them.
    last_confidence: np.ndarray  # This is the `confidence` of each request's last draft, before that was cut.
    step_ms: np.ndarray  # step_ms[n] is the time of the whole step, if it verifies n drafted tokens in all.


class Setting:
    """What a spec names, with a value for each parameter: a policy, or the rounds of a log as they ran."""

    name: ClassVar[str]  # Specs use this name. It is the class's name unless it is set.
    source: ClassVar[str] = ""  # This says where the rule comes from.
    grid: ClassVar[str] = ""  # A default sweep tries these values, each under every usual cap.
    _caveat: ClassVar[str] = ""  # This says where the policy's engine will differ from simlab's results.
    _role: ClassVar[str] = "dynamic"  # See `role_of`.

    @property
    def _rung(self) -> Rung | None:
        """The rule as a ladder, on which thresholds and caps share one walk. Only a built-in policy's is used."""
        return None

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        record_fits(cls)

    def __init__(self, **values: Any) -> None:
        if not is_built_in(type(self)):
            read_fields(type(self))  # The author may have changed a default since the class was last used.
        parameters = self.parameters()
        for key in values:
            if key not in parameters:
                raise SimlabError(f"Policy '{self.name}' has no parameter '{key}'. {suggest(key, parameters)}")
        for key, field in parameters.items():
            if key not in values:
                vars(self)[key] = field.type(field.default)
                continue
            vars(self)[key] = checked_value(self.name, key, field, values[key])
            if field.fitted:
                vars(self)[FIT] = FitRecord()

    def __setattr__(self, name: str, value: Any) -> None:
        field = fields_of(type(self)).get(name)
        if field is None or field.role == "buffer":
            if name in HOOKS and callable(value):
                raise SimlabError(f"{self.name} is given its hook '{name}' as an attribute. Define it in the class.")
            if getattr(getattr(type(self), name, None), "fset", None):  # The name is a property with a setter.
                object.__setattr__(self, name, value)
            else:
                vars(self)[name] = value
        elif isinstance(value, Field):  # A dataclass's __init__ passes the declaration on as the default.
            vars(self)[name] = value.default if field.role == "memory" else field.type(value.default)
        elif field.keeps_whole and float(value) % 1:
            raise SimlabError(
                f"{self.name} changes '{name}', a whole number, which would drop fractions. Declare it as "
                f"`{name} = simlab.state(...)` or `simlab.scratch(...)`, or annotate it as int or float."
            )
        else:
            vars(self)[name] = field.type(value)  # Compiled code converts the value in the same way.

    @classmethod
    def parameters(cls) -> dict[str, Field]:
        return {name: field for name, field in fields_of(cls).items() if field.role == "param"}

    def _highest(self, parameter: str) -> float:
        """Return the highest value that the parameter can take, given the others."""
        return self.parameters()[parameter].high

    @property
    def values(self) -> dict[str, Any]:
        """The values of the parameters, without those that are still to be fitted."""
        known = FIT in vars(self)
        return {name: getattr(self, name) for name, field in self.parameters().items() if known or not field.fitted}

    @property
    def spec(self) -> str:
        """The text that names this setting, such as `static:k=5`."""
        values = ",".join(f"{key}={value_text(value)}" for key, value in self.values.items())
        return f"{self.name}:{values}" if values else self.name

    def __repr__(self) -> str:
        return self.spec


class Policy(Setting):
    """Subclass this, declare parameters as class attributes, and override the hooks that you need.

    The same hooks run compiled in replay, interpreted in replay, and in the live decoder. A policy that is fitted to
    data also defines `fit(self, tokens)`, which takes a table from `simlab.drafted_tokens`.
    """

    # Name here what a helper reads from the draft. simlab also finds out as it runs.
    needs: ClassVar[tuple[str, ...]] = ()
    if TYPE_CHECKING:
        max: int

    @property
    def _reuses(self) -> bool:
        """Whether the policy is known, before it runs, to answer REUSE."""
        return False

    # A hook may answer any kind of number, numpy's too, so the types here leave that to each subclass.

    def reset(self) -> None:
        """Prepare for a new request."""

    def limit(self, draft: Draft) -> Any:
        """Return the most tokens to draft in this round, or `math.inf` for no limit."""
        return self.max

    def stop(self, draft: Draft) -> Any:
        """Answer CONTINUE, STOP, DROP or REUSE after each drafted token."""
        return CONTINUE

    def shortest(self, draft: Draft) -> Any:
        """Return the least length for this round's draft. A shorter one is dropped whole, with its passes paid."""
        return 0

    def update(self, draft: Draft) -> None:
        """Learn from the round, after the target has verified the draft."""

    def pick_drafter(self, draft: Draft) -> Any:
        """Return the drafter for this round, as its place or its name among the given traces or in a stack.

        This is called as each round begins, before `limit`.
        """
        return 0

    def share_budget(self, batch: Batch) -> Any:
        """Return how many tokens of each draft to verify. This is called once a step, when all requests have drafted.

        Only `simlab.load` runs a policy that defines it. Here `self` belongs to no request, so it has parameters and
        memory alone.
        """
        return batch.lengths


def fresh_copy(policy: Policy, copies: dict[int, Any] | None = None) -> Policy:
    """Return a copy of the policy as it stands before a request's first round. `copies` is `copy.deepcopy`'s memo."""
    clone = copy.deepcopy(policy, copies)
    for name, field in fields_of(type(policy)).items():
        if field.role == "memory":
            setattr(clone, name, vars(clone)[name] if name in vars(clone) else copy.deepcopy(field.default, copies))
        elif field.role != "param":
            setattr(clone, name, np.zeros(BUFFER_SIZE) if field.role == "buffer" else field.default)
    return clone


def hooks_of(cls: type[Policy]) -> dict[str, Any]:
    """Return the per-request hooks that the class overrides."""
    return {hook: getattr(cls, hook) for hook in HOOKS if getattr(cls, hook) is not getattr(Policy, hook)}


def own_hook(cls: type, name: str) -> Any:
    """Return the class's BATCH_HOOK or PICK_HOOK, or None if the class does not override it."""
    hook = getattr(cls, name, None)
    return hook if callable(hook) and hook is not getattr(Policy, name) else None
