"""Cross-fitting: a policy is fitted once for each fold of the prompts, without that fold, and is scored on it."""

import contextlib
import copy
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np

from simlab.core.errors import SimlabError, public
from simlab.core.notes import notify
from simlab.policies import Setting
from simlab.policies.base import fresh_copy
from simlab.policies.fields import class_data, fields_of
from simlab.policies.fitting import (
    FIT,
    FOLDS,
    SHARED_BY_FIT,
    Folds,
    fit_of,
    folds_of,
    has_fit_hook,
    is_unfitted,
    needs_fit,
)
from simlab.policies.inspection import contents_of, is_built_in, users_classes
from simlab.policies.specs import PolicyLike, parse_policy, policy_file
from simlab.policies.user.blame import blame
from simlab.simulation.options import Options
from simlab.simulation.sweeps.job import Job
from simlab.simulation.sweeps.tokens import token_table
from simlab.traces import Trace, TraceLike, load_trace
from simlab.traces.trace import all_prompt_keys, chat_keys, drawn_prompts

if TYPE_CHECKING:
    import pandas as pd

_Setting = TypeVar("_Setting", bound=Setting)

FOLD_COUNT = 5
_FIT_TOKENS = 65_536  # A longer trace is fitted on a random sample of prompts with about this many output tokens.
_MOST_FIT_TOKENS = 3 * _FIT_TOKENS  # If even the fewest prompts have more, only some of each one's requests are taken.


def _fitted(setting: Any, tokens: "pd.DataFrame", seed: int) -> Setting:
    from simlab.policies.user.isolation import isolated  # Its imports would slow every start.

    with isolated(setting, seed) as start, blame(f"{setting.name}.fit"):
        policy: Any = start("fit")
        returned = policy.fit(tokens.reset_index(drop=True))
        policy = returned if type(returned) is type(policy) else policy
    if changed := SHARED_BY_FIT.get(type(setting)):
        raise SimlabError(
            f"{setting.name}.fit changes '{changed}', which all folds share, so the policy would be scored on what "
            "it was fitted to. Keep what it fits on `self`."
        )
    for name, field in fields_of(type(policy)).items():
        if field.role in ("state", "scratch") and vars(policy).get(name, field.default) != field.default:
            raise SimlabError(
                f"{setting.name}.fit sets '{name}', which starts afresh with each request, so the fit would be lost. "
                "Fit a parameter, and copy it in `reset`."
            )
    return policy


def _with_values(fitted: Setting, setting: Setting) -> Setting:
    """Return the fitted policy, with the other parameters of an unfitted setting of its class."""
    twin = copy.copy(fitted)
    vars(twin).update(setting.values | {FIT: replace(vars(fitted)[FIT], unfitted=setting)})
    return twin


def _training_tokens(trace: Trace, keys: np.ndarray, prompts: np.ndarray, options: Options) -> "pd.DataFrame":
    sizes = np.concatenate([part.tokens for part in trace.outlines()])
    count = max(2 * FOLD_COUNT, round(len(prompts) * _FIT_TOKENS / sizes.sum()))
    rows = np.flatnonzero(np.isin(keys, prompts[:count]))
    if (step := -(-sizes[rows].sum() // _MOST_FIT_TOKENS)) > 1:
        rows = np.sort(np.concatenate([rows[keys[rows] == key][::step] for key in prompts[:count]]))
    sample = trace if len(rows) == len(keys) else trace.take(rows.tolist())
    return token_table(sample, None, None, replace(options, schedule=Options.schedule, batch_size=1))


def in_folds(settings: Iterable[Setting], trace: Trace, options: Options, refit: bool = False) -> list[Setting]:
    """Return the settings, with each one that is still to be fitted replaced by a copy that holds its folds.

    A setting that was fitted to some of these prompts is fitted again if `refit` is set, and gets a caveat otherwise.
    """
    job, keys = Job(trace.header, options), cache(lambda: chat_keys(trace))
    prompts = cache(lambda: drawn_prompts(keys(), options.seed))
    tokens = cache(lambda: _training_tokens(trace, keys(), prompts(), options))
    shared: dict[type, list[Setting]] = {}

    @cache
    def fold_of() -> dict[int, int]:
        """Return the fold of each prompt's key. The turns of a chat share one."""
        of_chat = {key: index % FOLD_COUNT for index, key in enumerate(prompts().tolist())}
        return {key: of_chat[chat] for key, chat in zip(all_prompt_keys(trace).tolist(), keys().tolist())}

    def fits(setting: Setting) -> list[Setting]:
        """Fit each fold. A built-in policy's fit ignores its other parameters, so its whole grid shares one."""
        if type(setting) in shared:
            return [_with_values(fitted, setting) for fitted in shared[type(setting)]]
        folds = tokens()["prompt_key"].map(fold_of())
        count = min(FOLD_COUNT, len(prompts()))
        fitted = [_fitted(setting, tokens()[folds != fold], options.seed) for fold in range(count)]
        if is_built_in(type(setting)):
            shared[type(setting)] = fitted
        return fitted

    def ready(setting: Setting) -> Setting:
        fit = fit_of(setting)
        if fit and fit.prompt_keys and (seen := len(fit.prompt_keys.intersection(fold_of()))):
            if refit:
                setting = fit.unfitted
            else:
                caveat = (
                    f"'{setting.name}' was fitted to {seen} of these {len(fold_of())} prompts, which flatters it. "
                    "Score it on others, or give it unfitted, and it is fitted in folds."
                )
                setting = copy.copy(setting)
                vars(setting)[FIT] = replace(fit, caveat=caveat)
        if not is_unfitted(setting) or folds_of(setting):
            return setting
        if job.refusal(setting) or not job.lists_tokens or len(prompts()) < 2:
            return setting
        twin = copy.copy(setting)
        try:
            fitted = fits(setting)
        except SimlabError as error:
            if needs_fit(setting) or not error.__cause__:  # Otherwise `fit` failed, and may be meant for other data.
                raise
            notify("fit-failed", str(error), setting.name)
            return setting
        vars(twin)[FOLDS] = Folds(fitted, fold_of())
        return twin

    return [ready(setting) for setting in settings]


@overload
def fit(trace: TraceLike, policy: _Setting | type[_Setting], *, drafter: Any = None, seed: int = ...) -> _Setting: ...
@overload
def fit(trace: TraceLike, policy: PolicyLike, *, drafter: Any = None, seed: int = ...) -> Any: ...
@public
def fit(trace: TraceLike, policy: PolicyLike, *, drafter: Any = None, seed: int = Options.seed) -> Setting:
    """Return a copy of the policy, fitted to all of the trace's drafted tokens."""
    setting, options, opened = parse_policy(policy), Options(drafter=drafter, seed=seed), load_trace(trace)
    if not has_fit_hook(type(setting)):
        raise SimlabError(f"'{setting.name}' has no method fit(self, tokens), so there is nothing to fit.")
    Job(opened.header, options).check(setting, opened.source)
    return _fitted(setting, token_table(opened, None, None, options), seed)


def fitted_spec(policy: Setting, given: str) -> str:
    """Return the spec of a policy fitted from the spec `given`, after checking that it makes the same policy again."""
    file, spec = policy_file(given.strip()), policy.spec
    if file:
        spec = f"{file}:{type(policy).__name__}{spec.removeprefix(policy.name)}"

    def contents(setting: Any) -> dict[str, bytes]:
        values = ChainMap(vars(fresh_copy(setting)), *map(class_data, users_classes(type(setting))))
        return contents_of({name: value for name, value in values.items() if name not in (FIT, *setting.values)})

    with contextlib.suppress(SimlabError):
        again = parse_policy(spec)
        if fit_of(again) and again.spec == policy.spec and contents(again) == contents(policy):
            return spec
    raise SimlabError(
        f"A spec cannot hold what '{policy.name}' fits. Declare up to 32 numbers as "
        "simlab.param(..., fitted=True), or call simlab.fit from Python."
    )
