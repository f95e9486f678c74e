"""A setting's traits say what it reads, whether it remembers, and whether it compiles.

Nothing here is a guess. A policy is shown only what its traits say that it reads. If it reads more, the run stops with
`Retrace`, and starts again with traits that allow for that.
"""

import copy
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from simlab.policies.base import (
    BATCH_FIELDS,
    BATCH_HOOK,
    COST_FIELDS,
    PICK_HOOK,
    ROUND_FIELDS,
    Policy,
    Setting,
    hooks_of,
    own_hook,
)
from simlab.policies.builtin.static import Static
from simlab.policies.fields import fields_of, fields_with_role, first_value, read_fields
from simlab.policies.fitting import FOLDS, folds_of
from simlab.policies.inspection import is_built_in
from simlab.policies.user.checks import check_hooks, named_reads, proved_memoryless
from simlab.policies.user.translation import NotCompiled, Program, as_constant, translate

_Setting = TypeVar("_Setting", bound=Setting)
_Result = TypeVar("_Result")
_OF_THE_DISTRIBUTION = {"entropy", "top10_mass", "top_probs", "top_ids"}  # These are the same whichever token is drawn.
NEEDS_LOAD = "it shares a budget among the requests of a batch, which only `simlab load` runs."


@dataclass(frozen=True, eq=False)
class Traits:
    reads: frozenset[str] = frozenset()  # The policy reads these attributes of the draft.
    stops: bool = False  # It overrides `stop`.
    remembers: bool = False  # Something of one round may change a later round.
    learns: bool = False  # Something of one request may change a later request.
    reuses: bool = False
    planned: bool = False  # It is the oracle.
    shares_budget: bool = False  # It cuts the drafts of a batch together.
    picks: bool = False  # It picks each round's drafter.
    built_in: bool = True
    program: Program | None = None  # This is a user's policy, translated for compiling.
    obstacle: str = ""  # This says why a user's policy is not compiled.

    @cached_property
    def signals(self) -> tuple[str, ...]:
        return tuple(sorted(self.reads - {*ROUND_FIELDS, *COST_FIELDS, *BATCH_FIELDS, "token"}))

    @property
    def reads_tokens(self) -> bool:
        return "token" in self.reads

    @cached_property
    def asks_costs(self) -> bool:
        """Whether the policy's rounds differ from one profile to the next."""
        return self.planned or not self.reads.isdisjoint(COST_FIELDS)

    @cached_property
    def sees_batch(self) -> bool:
        return not self.reads.isdisjoint(BATCH_FIELDS)

    @property
    def watches(self) -> bool:
        """Whether the policy is shown each drafted token."""
        return self.stops or self.reads_tokens or bool(self.signals)

    @property
    def judges_tokens(self) -> bool:
        """Whether the policy's answers may depend on which token was drawn."""
        return self.reads_tokens or not _OF_THE_DISTRIBUTION.issuperset(self.signals)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Traits":
        return self


class Retrace(BaseException):
    """A policy did what its traits do not allow for. This is no `Exception`, so that the policy cannot catch it."""

    def __init__(self, reads: Iterable[str] = (), reuses: bool = False, obstacle: str = "") -> None:
        super().__init__(frozenset(reads), reuses, obstacle)

    def allowed_for(self, setting: _Setting) -> _Setting:
        """Return a copy of the setting whose traits allow for what the policy did."""
        (reads, reuses, obstacle), old = self.args, traits(setting)
        new = replace(old, reads=old.reads | reads, reuses=old.reuses or reuses, obstacle=old.obstacle or obstacle)
        return _with_traits(setting, new)


def _with_traits(setting: _Setting, new_traits: Traits) -> _Setting:
    clone = copy.copy(setting)
    vars(clone)["_traits"] = new_traits
    return clone


def _from_code(policy: Policy) -> Traits:
    hooks = hooks_of(type(policy))
    needs = [policy.needs] if isinstance(policy.needs, str) else policy.needs
    learns = bool(fields_with_role(type(policy), "memory"))
    batch_hook, pick_hook = own_hook(type(policy), BATCH_HOOK), own_hook(type(policy), PICK_HOOK)
    of_batch = ["confidence"] if named_reads(batch_hook) & {"confidence", "last_confidence"} else []
    return Traits(
        reads=frozenset(needs).union(of_batch, named_reads(pick_hook), *map(named_reads, hooks.values())),
        stops="stop" in hooks,
        remembers=learns or pick_hook is not None or not proved_memoryless(policy),
        learns=learns,
        reuses=policy._reuses,
        planned=policy._role == "bound",
        shares_budget=batch_hook is not None,
        picks=pick_hook is not None,
        built_in=is_built_in(type(policy)),
    )


def _translated(cls: type[Policy]) -> Program | NotCompiled:
    read_fields(cls)
    check_hooks(cls)
    for hook in (BATCH_HOOK, PICK_HOOK):
        if own_hook(cls, hook):
            return NotCompiled(f"it defines {hook}")
    try:
        return translate(cls)
    except NotCompiled as obstacle:
        return obstacle


def _users_traits(policy: Policy, program: Program | NotCompiled, copies: dict[int, Any]) -> Traits:
    from_code, fields = _from_code(policy), fields_of(type(policy))

    def constant(name: str, value: Any) -> Any:
        if name in getattr(program, "arrays", ()) and isinstance(value, list | tuple):
            raise NotCompiled(f"'{name}' is used as an array, but is none")
        if id(value) not in copies:  # The settings of a grid share one copy of their class's table.
            copies[id(value)] = as_constant(name, value), value  # The value is kept, so that no other gets its id.
        return copies[id(value)][0]

    if isinstance(program, NotCompiled):
        return replace(from_code, obstacle=str(program))
    try:
        values = {
            name: constant(name, first_value(policy, name))
            if name in fields and fields[name].role != "param"
            else constant(name, inspect.getattr_static(policy, name, None))
            for name in sorted(program.attributes)
            if name not in fields or fields[name].role != "buffer"
        }
    except NotCompiled as obstacle:
        return replace(from_code, obstacle=str(obstacle))
    program = program._replace(constants=program.constants | values)
    return replace(from_code, reads=from_code.reads | program.reads, program=program)


def prepared(settings: Iterable[_Setting]) -> list[_Setting]:
    """Return the settings, ready to run. A user's policies are copied, with their traits as they stand at this call."""
    programs: dict[type, Program | NotCompiled] = {}
    copies: dict[int, Any] = {}

    def ready(setting: _Setting) -> _Setting:
        if not isinstance(setting, Policy) or is_built_in(type(setting)):
            return setting
        if type(setting) not in programs:
            programs[type(setting)] = _translated(type(setting))
        if not (folds := folds_of(setting)):
            return _with_traits(setting, _users_traits(setting, programs[type(setting)], copies))
        fitted = [ready(policy) for policy in folds.policies]
        each = [traits(policy) for policy in fitted]
        obstacle, remembers = max(fold.obstacle for fold in each), any(fold.remembers for fold in each)
        clone = _with_traits(setting, replace(each[0], obstacle=obstacle, remembers=remembers))
        vars(clone)[FOLDS] = replace(folds, policies=fitted)
        return clone

    return [ready(setting) for setting in settings]


def fitted_copies(setting: Setting) -> list[Setting]:
    """Return each fold's fitted policy. All of them get the traits that were observed in any fold."""
    shared, folds = traits(setting), folds_of(setting)
    seen = Retrace(shared.reads, shared.reuses, shared.obstacle)
    return [seen.allowed_for(policy) for policy in folds.policies] if folds else []


def observed(setting: _Setting, run: Callable[[_Setting], _Result]) -> _Result:
    """Return `run(setting)`. After each Retrace, run it again with traits that allow for what the policy did."""
    setting = prepared([setting])[0]
    while True:
        try:
            return run(setting)
        except Retrace as event:
            setting = event.allowed_for(setting)


_LOGGED = Traits()
_built_in: dict[tuple[type, bool], Traits] = {}


def traits(setting: Setting) -> Traits:
    if "_traits" in vars(setting):
        return vars(setting)["_traits"]
    if not isinstance(setting, Policy):
        return _LOGGED
    key = (type(setting), setting._reuses)
    if key not in _built_in:
        if not is_built_in(type(setting)):
            return traits(prepared([setting])[0])
        _built_in[key] = _from_code(setting)
    return _built_in[key]


def is_replayed(setting: Setting) -> bool:
    """Say whether the setting is a policy, and not the rounds of a log as they ran."""
    return isinstance(setting, Policy)


def fixed_length(setting: Setting) -> int | None:
    """Return the length of every draft if the setting is static, and None otherwise."""
    return setting.k if type(setting) is Static else None


def is_plain(setting: Setting) -> bool:
    """Say whether this is plain decoding, the one setting that pays no overhead."""
    return fixed_length(setting) == 0


def role_of(setting: Setting) -> str:
    """Return "static", "dynamic", "tree", "bound" for the oracle, or "recorded" for a log's own rounds."""
    return setting._role if fixed_length(setting) is None else "static"
