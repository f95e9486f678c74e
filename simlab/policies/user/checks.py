"""Check a user's hooks from their bytecode: that simlab will call them, what they read, and whether they remember.

Where the bytecode proves nothing, simlab assumes the worst, or watches the policy run.
"""

import dis
import inspect
import math
from difflib import get_close_matches
from types import FunctionType
from typing import Any

import numpy as np

from simlab.core.errors import SimlabError
from simlab.core.notes import notify
from simlab.policies import Draft, Policy, Setting
from simlab.policies.base import BATCH_FIELDS, BATCH_HOOK, COST_FIELDS, HOOKS, PICK_HOOK, hooks_of, own_hook
from simlab.policies.fields import fields_of
from simlab.policies.inspection import is_built_in, nested_code, outside_names, reachable_functions, users_classes

_READS = ("LOAD_ATTR", "LOAD_METHOD")
_THIS_ROUND = {"start", "context", "remaining", "sampled", "length", *COST_FIELDS, *BATCH_FIELDS}
# These names in `math` and numpy, and these methods of arrays, change nothing.
_PURE_NAMES = {name for name in dir(math) if not name.startswith("_")} | {
    *("abs", "all", "any", "argmax", "argmin", "clip", "dot", "max", "maximum", "mean", "median", "min", "minimum"),
    *("power", "round", "sign", "std", "sum", "var", "where", "CONTINUE", "STOP", "DROP", "REUSE"),
}
_PURE_VALUES = (math, np, abs, all, any, bool, float, int, len, max, min, range, round, sorted, sum)
_WRITES = ("STORE_", "DELETE_", "IMPORT_", "KW_NAMES", "CALL_KW", "CALL_FUNCTION_EX")
_LOCAL_WRITES = ("STORE_FAST", "DELETE_FAST")


def named_reads(method: Any) -> set[str]:
    """Return the attributes that a hook reads as `draft.name`. It may read others in ways that this cannot see."""
    if not isinstance(method, FunctionType) or method.__code__.co_argcount < 2:
        return set()
    steps = [step for step in dis.get_instructions(method) if step.opname != "EXTENDED_ARG"]
    return {
        step.argval
        for before, step in zip(steps, steps[1:])
        if step.opname in _READS
        and before.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        and (before.argval[-1] if isinstance(before.argval, tuple) else before.argval) == method.__code__.co_varnames[1]
        and not step.argval.startswith("_")
    }


def _is_pure(value: Any) -> bool:
    return (
        isinstance(value, int | float | str | np.number | np.ndarray)
        or any(value is pure for pure in _PURE_VALUES)
        or (inspect.isbuiltin(value) and value.__self__ is math)
        or (inspect.ismodule(value) and value.__name__ == "simlab")
    )


def _is_memoryless(policy: Policy, method: Any, readable: set[str]) -> bool:
    """Say whether no instruction of a hook can keep anything past its round, or read what an earlier round kept."""
    if not isinstance(method, FunctionType) or not named_reads(method) <= readable:
        return False
    fields, outside = fields_of(type(policy)), outside_names(method)
    steps = [step for code in nested_code(method.__code__) for step in dis.get_instructions(code)]
    values: list[Any] = []
    for step in steps:
        name = step.argval
        if step.opname == "STORE_ATTR":
            if name not in fields or fields[name].role != "scratch":
                return False
        elif step.opname.startswith(_WRITES) and not step.opname.startswith(_LOCAL_WRITES):
            return False
        elif step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and name in method.__code__.co_freevars):
            values.append(outside.get(name))
        elif step.opname in (*_READS, "LOAD_SUPER_ATTR") and name not in readable:
            if name in fields:
                field = fields[name]
                values.append(None if field.role in ("buffer", "memory") else field.type(field.default))
            else:
                values.append(inspect.getattr_static(policy, name, 0 if name in _PURE_NAMES else None))
    in_place = any(step.opname == "BINARY_OP" and step.argrepr.endswith("=") for step in steps)
    return all(map(_is_pure, values)) and not (in_place and any(isinstance(value, np.ndarray) for value in values))


def proved_memoryless(policy: Policy) -> bool:
    """Say whether the bytecode proves that nothing of one round, such as its length, can change a later answer."""
    hooks = hooks_of(type(policy))
    signals = named_reads(hooks.get("stop")) - {"accepted", "passes"}  # Outside `stop`, signals are the last round's.
    return "update" not in hooks and all(
        _is_memoryless(policy, method, _THIS_ROUND | signals if hook == "stop" else _THIS_ROUND)
        for hook, method in hooks.items()
        if hook != "reset"
    )


def _check_shape(cls: type[Policy], hook: str, method: FunctionType) -> None:
    arguments = {"reset": ("self",), BATCH_HOOK: ("self", "batch")}.get(hook, ("self", "draft"))
    try:
        inspect.signature(method).bind(*arguments)
    except (TypeError, ValueError):
        raise SimlabError(f"{cls.name}.{hook} must be a method that takes ({', '.join(arguments)}).") from None
    if inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
        raise SimlabError(f"{cls.name}.{hook} would never run. Write it without `async` and `yield`.")


def _uncalled_methods(cls: type[Policy]) -> dict[str, FunctionType]:
    codes = [code for function in reachable_functions(cls) for code in nested_code(function.__code__)]
    used = {name for code in codes for name in code.co_names}
    written = {name: member for base in users_classes(cls)[::-1] for name, member in vars(base).items()}
    # A hook may be an alias, as in `stop = should_stop`.
    hooks = [written[hook] for hook in (*HOOKS, BATCH_HOOK, PICK_HOOK) if hook in written]
    return {
        name: method
        for name, method in written.items()
        if isinstance(method, FunctionType) and method not in hooks and not name.startswith("__")
        if not used & {name, "getattr"}
    }


def _meant_hooks(name: str, method: FunctionType, missing: list[str]) -> tuple[list[str], bool]:
    """Return the missing hooks that an uncalled method may have been meant as, and whether that is certain.

    The user's own program may call the method, so a name such as `set_limit` proves nothing if the policy has hooks.
    """
    arguments, word = list(inspect.signature(method).parameters)[1:], name.lower()
    shaped = [hook for hook in missing if (hook == "reset") == (not arguments)]
    near = [hook for hook in shaped if hook in word.split("_") or word.startswith(hook)]
    near = near[:1] or get_close_matches(word, [hook for hook in shaped if hook not in word], 1, 0.7)
    takes_draft = arguments[:1] == ["draft"] or not named_reads(method).isdisjoint(Draft.__annotations__)
    stores = any(step.opname == "STORE_ATTR" for step in dis.get_instructions(method))
    has_no_hook = len(missing) == len(HOOKS)
    if takes_draft:
        near = near or [hook for hook in shaped if hook in word][:1]
        if not near and stores and "update" in shaped:
            return ["update"], True
        return near or shaped, bool(near) or has_no_hook
    return (near, True) if has_no_hook or (stores and not arguments) else ([], False)


def check_hooks(cls: type[Setting]) -> None:
    """Refuse a hook of the wrong shape, and a method that looks like a hook but that nothing would ever call."""
    if is_built_in(cls) or not issubclass(cls, Policy):
        return
    hooks = hooks_of(cls)
    for hook, method in hooks.items():
        _check_shape(cls, hook, method)
    for hook in (BATCH_HOOK, PICK_HOOK):
        if method := own_hook(cls, hook):
            _check_shape(cls, hook, method)
    missing = [hook for hook in HOOKS if not any(hook in vars(base) for base in users_classes(cls))]
    for name, method in _uncalled_methods(cls).items():
        meant, sure = _meant_hooks(name, method, missing)
        if meant:
            message = (
                f"{cls.name}.{name} is no hook, and nothing calls it. Did you mean "
                f"{' or '.join(map(repr, meant))}? The hooks are {', '.join(HOOKS)}."
            )
            if sure:
                raise SimlabError(message)
            notify("uncalled-method", message, cls.name)
    if "limit" not in hooks and not hasattr(cls, "max"):
        raise SimlabError(f"Policy '{cls.name}' needs a cap on its drafts: a parameter `max`, or a method `limit`.")
