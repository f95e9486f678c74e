"""Run a policy's hooks as Python, alike in replay and in the live decoder. This defines what a policy means."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from simlab.core.errors import SimlabError
from simlab.policies.base import BATCH_FIELDS, COST_FIELDS, ROUND_FIELDS, Batch, Draft, Policy, fresh_copy
from simlab.policies.fields import fields_with_role
from simlab.policies.traits import NEEDS_LOAD, Retrace, traits
from simlab.policies.user.blame import blame
from simlab.policies.user.exact import as_length, as_verdict

_attributes_of = vars(Draft)["__dict__"].__get__


class _WatchedDraft(Draft):
    """A draft that holds only what the policy is known to read, and stops the run when it reads anything else."""

    __slots__ = ("_missed", "_hidden")
    _missed: set[str]  # The policy asked for these. They are kept in case it catches even a Retrace.
    _hidden: set[str]  # The drafter has these signals too, but the policy is not shown them.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._missed.add(name)
        raise Retrace(self._missed)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        if getattr(self, "_hidden", None):
            self._missed.update(self._hidden)
            raise Retrace(self._missed)
        return _attributes_of(self)


class _WatchedBatch(Batch):
    """A batch that holds only the signals that the policy is known to read, and stops the run at any other."""

    def __getattr__(self, name: str) -> Any:
        signals, reads = vars(self).get("_signals", {}), vars(self).get("_reads", ())
        if name.startswith("_"):
            raise AttributeError(name)
        if name in signals:
            return signals[name]
        if (signal := name.removeprefix("last_")) in reads:
            raise SimlabError(f"A batch has no '{name}'. It has {', '.join(Batch._fields)}, and each token's signals.")
        raise Retrace({signal})

    confidence = property(lambda self: self.__getattr__("confidence"))
    last_confidence = property(lambda self: self.__getattr__("last_confidence"))


class Runner:
    """A runner calls one policy's hooks, and checks their answers.

    `signals` are all that the drafter has, with their widths. `costs` is for a policy that asks for them.
    """

    def __init__(
        self, setting: Policy, start: Callable[[str], Policy], signals: Mapping[str, int], sampled: bool, costs: Any
    ) -> None:
        self.traits, self._cls, self._start, self._policy = traits(setting), type(setting), start, setting
        self.spec = setting.spec
        scratch = fields_with_role(self._cls, "scratch")
        self._scratch = {name: field.type(field.default) for name, field in scratch.items()}
        self._initial: dict[str, Any] = dict.fromkeys(ROUND_FIELDS, 0) | {"sampled": sampled}
        self._initial |= {name: np.zeros(signals[name]) if signals[name] else 0.0 for name in self.traits.signals}
        self._initial |= {"token": 0} if self.traits.reads_tokens else {}
        self._initial |= dict.fromkeys(BATCH_FIELDS, 1) if self.traits.sees_batch else {}
        if self.traits.asks_costs and costs:
            self._initial |= {name: getattr(costs, name) for name in COST_FIELDS}
        self._memory_names = list(fields_with_role(self._cls, "memory"))
        self.memory: dict[str, Any] = {}  # This holds what the policy has learnt so far.
        self.draft = _WatchedDraft()
        self.draft._missed, self.draft._hidden = set(), set(signals) - self.traits.reads

    def begin(self, request_id: str) -> "Runner":
        """Start a request afresh. `reset` comes next."""
        shown = {key: value.copy() if isinstance(value, np.ndarray) else value for key, value in self._initial.items()}
        return self.resume((self._start(request_id), shown))

    def _number(self, hook: str, answer: Any) -> float:
        if type(answer) not in (bool, int, float):
            values = np.asarray(answer)
            if values.size != 1 or values.dtype.kind not in "biuf":
                wanted = "True, False, simlab.DROP or simlab.REUSE" if hook == "stop" else "a number of tokens"
                raise SimlabError(f"{self._cls.name}.{hook} answered {answer!r:.40}. It must answer {wanted}.")
            return values.item()
        return answer

    def _length(self, hook: str, answer: Any) -> int:
        # The answer is clamped first, because a float cannot hold every whole number.
        return as_length(min(max(self._number(hook, answer), -1), 2**31))

    def reset(self) -> None:
        self._cls.reset(self._policy)

    def clear(self) -> None:
        """Start a round."""
        vars(self._policy).update(self._scratch)

    def pick_drafter(self, draft: Draft, names: list[str]) -> int:
        """Start a round, and return the place of its drafter among those with these names."""
        self.clear()
        answer = self._cls.pick_drafter(self._policy, draft)
        if isinstance(answer, str) and answer in names:
            return names.index(answer)
        if isinstance(answer, int | np.integer | np.bool_) and 0 <= answer < len(names):
            return int(answer)
        raise SimlabError(
            f"{self._cls.name}.pick_drafter answered {answer!r:.40}. It must answer one of {', '.join(names)}, or its "
            "place among those, from 0."
        )

    def limit(self, draft: Draft) -> int:
        return self._length("limit", self._cls.limit(self._policy, draft))

    def shortest(self, draft: Draft) -> int:
        return self._length("shortest", self._cls.shortest(self._policy, draft))

    def stop(self, draft: Draft) -> int:
        answer = self._cls.stop(self._policy, draft)
        return 0 if answer is None or answer is False else as_verdict(self._number("stop", answer))

    def update(self, draft: Draft) -> None:
        self._cls.update(self._policy, draft)
        self._save_memory_and_check_reads()

    def _save_memory_and_check_reads(self) -> None:
        for name in self._memory_names:
            self.memory[name] = vars(self._policy)[name]
        if self.draft._missed:
            raise Retrace(self.draft._missed)

    def suspend(self) -> tuple[Policy, dict[str, Any]]:
        """Return the state of the current request, which `resume` takes up again after others have had their turn."""
        self._save_memory_and_check_reads()
        return self._policy, _attributes_of(self.draft).copy()

    def resume(self, request: tuple[Policy, dict[str, Any]]) -> "Runner":
        self._policy, shown = request[0], _attributes_of(self.draft)
        vars(self._policy).update(self.memory)
        shown.clear()
        shown.update(request[1])
        return self

    def share_budget(self, batch: Batch, signals: dict[str, np.ndarray]) -> np.ndarray:
        offered, shown = batch.lengths.copy(), _WatchedBatch(*batch)
        vars(shown).update(_signals=signals, _reads=self.traits.reads)
        answer = self._cls.share_budget(self._policy, shown)
        lengths = np.asarray(answer)
        if lengths.shape != offered.shape or lengths.dtype.kind not in "biuf" or not (lengths >= 0).all():
            raise SimlabError(
                f"{self._cls.name}.share_budget answered {answer!r:.40}. It must answer a number of tokens, 0 or "
                f"more, for each of the batch's {len(offered)} requests."
            )
        return np.minimum(lengths, offered).astype(np.int64)

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which an exception is reported as the policy's."""
        return blame(f"Policy '{self.spec}'")


def _starting(setting: Policy, seed: int) -> contextlib.AbstractContextManager[Callable[[str], Policy]]:
    if traits(setting).built_in:
        return contextlib.nullcontext(lambda request_id: fresh_copy(setting))
    from simlab.policies.user.isolation import isolated  # Its imports would slow every start.

    return isolated(setting, seed)


@contextlib.contextmanager
def running(
    setting: Policy,
    seed: int,
    signals: Mapping[str, int],
    sampled: bool,
    costs: Any,
    memory: dict[str, Any],
    in_batches: bool = False,
) -> Iterator[Runner]:
    """Yield a runner for any number of requests. If they all end well, add what the policy learnt to `memory`."""
    if traits(setting).shares_budget and not in_batches:
        raise SimlabError(f"'{setting.spec}' cannot run here: {NEEDS_LOAD}")
    with _starting(setting, seed) as start:
        runner = Runner(setting, start, signals, sampled, costs)
        with runner.blamed():
            runner.memory = copy.deepcopy(memory)
        yield runner
        memory.update(runner.memory)
