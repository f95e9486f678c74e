"""Parse policy specs, which have the form `name:key=value,key=value`, and grids of them."""

import contextlib
import itertools
import linecache
import math
import re
import sys
import types
from collections.abc import Iterable
from decimal import Decimal, DecimalException
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np

from simlab.core.errors import SimlabError, one_of, public, suggest
from simlab.core.files import read_text
from simlab.core.limits import MAX_GRID_SETTINGS
from simlab.policies import BUILT_IN, Policy, Setting
from simlab.policies.base import BATCH_HOOK, HOOKS, PICK_HOOK
from simlab.policies.fields import as_array, checked_value, read_fields
from simlab.policies.fitting import FIT, FOLDS, fit_of
from simlab.policies.inspection import is_built_in
from simlab.policies.user.blame import blame
from simlab.policies.user.checks import check_hooks
from simlab.policies.user.reads import noting_reads

PolicyLike = str | Setting | type[Setting]
Policies = PolicyLike | Iterable["Policies"]

_Setting = TypeVar("_Setting", bound=Setting)
IN_FILE = re.compile(r"([^\0]+?\.py)(?::([^:]*)(?::(.*))?)?", re.DOTALL)


def parse_options(text: str, spec: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for part in text.split(",") if text.strip() else ():
        key, _, value = (piece.strip() for piece in part.partition("="))
        if not key or not value:
            raise SimlabError(f"In '{spec}', '{part}' is not key=value. For a list of values write 2/4/8.")
        if key in options:
            raise SimlabError(f"In '{spec}', {key} is given twice.")
        options[key] = value
    return options


def policy_file(spec: str) -> str | None:
    """Return the Python file that a spec names, if it names one."""
    match = IN_FILE.fullmatch(spec)
    return match[1] if match else None


def run_file(path: str) -> dict[str, Any]:
    """Run the user's file of policies or drafters, which is code by its nature, and return what it defines."""
    module = types.ModuleType("simlab_user_policy")
    module.__file__ = path
    # Once it has left sys.modules again, the module is pickled by value, so its classes can travel to a cluster.
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(Path(path).resolve().parent))
    try:
        with noting_reads(), blame(path):
            text = read_text(path)
            # The translator reads the source from this cache.
            linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
            exec(compile(text, path, "exec"), vars(module))
    finally:
        del sys.modules[module.__name__], sys.path[0]
    return vars(module)


def _load_class(path: str, name: str | None) -> type[Policy]:
    classes = {
        key: value
        for key, value in run_file(path).items()
        if isinstance(value, type) and issubclass(value, Policy) and not value.__module__.startswith("simlab.")
    }
    if not name and len(classes) == 1:
        return next(iter(classes.values()))
    if name not in classes:
        name = name or ""
        raise SimlabError(f"{path} has no subclass of simlab.Policy named '{name}'. {suggest(name, classes)}")
    return classes[name]


def _too_many(what: str) -> SimlabError:
    return SimlabError(f"{what} holds more than {MAX_GRID_SETTINGS:,} settings, the limit. Use coarser steps.")


def _range(text: str) -> list[str]:
    try:
        numbers = [Decimal(part) for part in text.split("..")]
        low, high, step = numbers if len(numbers) != 2 else (*numbers, Decimal(1))
        if len(numbers) == 2 and (low % 1 or high % 1):
            raise SimlabError(f"The range {text} needs a step, as in 0.1..0.9..0.1.")
        if not (step > 0 and high >= low and step.is_finite()) or "..." in text:
            raise SimlabError(f"The range {text} must run upwards, as low..high..step, with a step above 0.")
        if (high - low) / step >= MAX_GRID_SETTINGS:
            raise _too_many(f"The range {text}")
        return [str(low + index * step) for index in range(int((high - low) // step) + 1)]
    except SimlabError:
        raise
    except (DecimalException, ValueError):
        raise SimlabError(f"'{text}' is no range. Write 1..16, or 0.05..0.95..0.05 with a step.") from None


def expand_values(text: str) -> list[str]:
    """Return the values of `1..16`, `0.05..0.95..0.05` or `10/20/60`, or of a list of such ranges."""
    values: list[str] = []
    for part in text.split("/"):
        values += _range(part) if ".." in part else [part.strip()]
        if len(values) > MAX_GRID_SETTINGS:
            raise _too_many(f"The list {text:.40}")
    return values


def _nesting(value: Any) -> int:
    return 1 + _nesting(value[0]) if isinstance(value, list | tuple) and value else np.ndim(value)


def _axis(value: Any, default: Any) -> list[Any]:
    """Return the values that one parameter takes. For an array, a list is one value unless it is nested more deeply."""
    if isinstance(value, str):
        return expand_values(value)
    if np.ndim(default) and _nesting(value) <= np.ndim(default):
        return [value]
    return list(value) if isinstance(value, Iterable) else [value]


def grid(policy: type[_Setting], /, **values: Any) -> list[_Setting]:
    """Return a setting for every combination of `values`. Each is one value, a list, or text such as "1..16"."""
    check_hooks(policy)
    fields = read_fields(policy)
    arrays = {name for name, field in policy.parameters().items() if field.type is as_array}
    axes = [_axis(value, policy.parameters()[name].default if name in arrays else 0) for name, value in values.items()]
    if math.prod(map(len, axes)) > MAX_GRID_SETTINGS:
        raise _too_many(f"The grid of '{policy.name}'")
    # Another __init__, such as a dataclass's, would be given a spec's numbers as text.
    if policy.__init__ is not Setting.__init__:
        for name, axis in zip(values, axes):
            if name in fields:
                axis[:] = [checked_value(policy.name, name, fields[name], v) if type(v) is str else v for v in axis]
    with contextlib.nullcontext() if is_built_in(policy) else noting_reads(), blame(policy.name):
        return [policy(**dict(zip(values, combination))) for combination in itertools.product(*axes)]


def _expand(policies: Policies) -> Iterable[Setting]:
    if isinstance(policies, Setting):
        if is_built_in(type(policies)):
            type(policies)(**policies.values)  # This refuses a parameter that has since been set out of its bounds.
        return [policies]
    if isinstance(policies, type) and issubclass(policies, Setting):
        return grid(policies)
    if not isinstance(policies, Iterable):
        raise SimlabError(f"{policies!r} is no policy. Give a spec such as 'static:k=5', or a simlab.Policy.")
    if not isinstance(policies, str):
        return (policy for item in policies for policy in _expand(item))
    cls: type[Setting]
    if match := IN_FILE.fullmatch(policies.strip()):
        cls, options = _load_class(match[1], match[2]), match[3] or ""
    else:
        name, _, options = policies.partition(":")
        cls = BUILT_IN[one_of("policy", name.strip().lower(), BUILT_IN)]
    return grid(cls, **parse_options(options, policies))


def _identity(policy: Setting) -> tuple[Any, ...]:
    hooks = (getattr(type(policy), hook, None) for hook in (*HOOKS, BATCH_HOOK, PICK_HOOK))
    attributes = {name: value for name, value in vars(policy).items() if name not in ("_traits", FIT, FOLDS)}
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        # The prompts count too, because a model's repr hides what it was fitted to.
        held = repr(attributes), getattr(fit_of(policy), "prompt_keys", None)
    return *held, *(getattr(hook, "__code__", hook) for hook in hooks)


def parse_grid(policies: Policies) -> list[Setting]:
    """Return the distinct settings that specs, policies, classes and lists of them stand for."""
    settings: dict[str, Setting] = {}
    for policy in _expand(policies):
        earlier = settings.setdefault(policy.spec, policy)
        if earlier is not policy and _identity(earlier) != _identity(policy):
            raise SimlabError(
                f"Two different policies are both '{policy.spec}'. Rename one, or give them a parameter that differs."
            )
        if len(settings) > MAX_GRID_SETTINGS:
            raise _too_many("The sweep")
    if not settings:
        raise SimlabError("No policy is given.")
    return list(settings.values())


@overload
def parse_policy(policy: _Setting | type[_Setting]) -> _Setting: ...
@overload
def parse_policy(policy: PolicyLike) -> Any: ...  # A spec's parameters are known only once it is read.
@public
def parse_policy(policy: PolicyLike) -> Setting:
    """Return the `Setting` that a spec, a class or an instance stands for."""
    settings = parse_grid(policy)
    if len(settings) > 1:
        raise SimlabError(f"'{policy}' stands for {len(settings)} settings. Give one, or use `simlab sweep`.")
    return settings[0]
