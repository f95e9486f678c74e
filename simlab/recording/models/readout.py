"""Turns a drafter's pass into tokens and signals, alike in a recording and in a live run."""

import inspect
import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from simlab.core.errors import SimlabError, suggest
from simlab.core.limits import MAX_SIGNAL_NUMBERS, check_range
from simlab.policies.base import BATCH_FIELDS, COST_FIELDS, ROUND_FIELDS
from simlab.policies.specs import IN_FILE, run_file
from simlab.policies.user.blame import blame
from simlab.recording.models.model import Model
from simlab.recording.models.sampling import Sampling, check_not_nan, draw
from simlab.traces.encode import NOT_SIGNALS
from simlab.traces.header import USUAL_SIGNALS

DraftColumns = dict[str, list[Any]]  # The keys are "draft" and each signal, with one entry for each token.
FunctionLike = Callable[..., Any] | str | None  # A text names a function in a file, as in my.py:name.

_TOP_SIGNALS = ("top_probs", "top_ids")
_TAKEN = {*USUAL_SIGNALS, *_TOP_SIGNALS, *NOT_SIGNALS, *ROUND_FIELDS, *COST_FIELDS, *BATCH_FIELDS, "token", "branches"}
_BY_NAME = ("logits", "tokens")  # A function of signals gets these if it has parameters of these names.


def as_function(given: FunctionLike, option: str) -> Callable[..., Any] | None:
    """Return the user's function. A file that holds it is code by its nature, and is run."""
    if isinstance(given, str) and (in_file := IN_FILE.fullmatch(given)) and in_file[2]:
        defined = {name: value for name, value in run_file(in_file[1]).items() if callable(value)}
        if in_file[2] not in defined:
            raise SimlabError(f"{in_file[1]} has no function '{in_file[2]}'. {suggest(in_file[2], defined)}")
        return defined[in_file[2]]
    if given is not None and not callable(given):
        raise SimlabError(f"{option} is a function, or names one as FILE.py:NAME, but is {given!r:.60}.")
    return given


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__).strip("<>")


class TokenScores(NamedTuple):
    """What the drafter gives for the next token of each of some drafts."""

    logits: torch.Tensor  # The shape is [rows, the drafter's vocabulary].
    hidden: torch.Tensor | None = None  # This is the input of the drafter's output layer, [rows, size].


def _differ(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Say whether two results differ by more than rounding at 16 bits explains."""
    return one.shape != other.shape or bool((one - other).norm() > 0.02 * one.norm() + 0.01)


@contextmanager
def _inputs_of(layer: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    inputs: list[torch.Tensor] = []
    with layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].flatten(0, -2))):
        yield inputs


@dataclass(frozen=True)
class Readout:
    """How one drafter's passes are read. The user's functions always see logits and tokens by the target's ids."""

    vocab_size: int  # This is the target's size. A drafter's extra padding ids are cut off.
    keep_top: int = 0
    draft_logits: Callable[..., Any] | None = None
    signals: Callable[..., Any] | None = None
    # This gives TokenScores of the drafter's sizes with made-up values, which show what signals the function has.
    example: Callable[[], TokenScores] | None = None
    target_ids: Callable[[torch.Tensor], torch.Tensor] = lambda columns: columns

    @cached_property
    def own_widths(self) -> dict[str, int]:
        """The user's signals, each with its count of numbers for a token, or 0 for a scalar."""
        if self.signals is None or self.example is None:
            return {}
        with torch.inference_mode():
            scores = self.example()
            first = TokenScores(*(part[:1] for part in scores if part is not None))
            values, alone = (self.own_signals(some, some.logits.argmax(-1)) for some in (scores, first))
        for name in values:
            if (
                not (isinstance(name, str) and name.isidentifier())
                or name in _TAKEN
                or name.startswith(("_", "branch_"))
            ):
                raise SimlabError(f"{name!r} cannot name a signal: simlab uses it, or it is no plain name. Rename it.")
            if name not in alone or _differ(values[name][0], alone[name][0]):
                raise SimlabError(
                    f"The signal '{name}' is random, or depends on the other rows, so a live run would not get what is "
                    "recorded. If a module with dropout or batch normalisation gives it, call that module's .eval()."
                )
        numbers = sum(rows[0].numel() for rows in values.values()) + len(USUAL_SIGNALS) + 2 * self.keep_top
        check_range("The count of the signals' numbers for a token", numbers, 1, MAX_SIGNAL_NUMBERS)
        return {name: rows.shape[1] if rows.ndim > 1 else 0 for name, rows in values.items()}

    @cached_property
    def _plain_widths(self) -> dict[str, int]:
        return dict.fromkeys(USUAL_SIGNALS, 0) | dict.fromkeys(_TOP_SIGNALS if self.keep_top else (), self.keep_top)

    @property
    def widths(self) -> dict[str, int]:
        return self._plain_widths | self.own_widths

    def empty_draft(self) -> DraftColumns:
        return {name: [] for name in ("draft", *self.widths)}

    def _column_ids(self, values: torch.Tensor) -> torch.Tensor:
        """Return the target's id for each column of a drafter's logits or probabilities."""
        columns = torch.arange(values.shape[-1], device=values.device)
        return columns if len(columns) == self.vocab_size else self.target_ids(columns)

    def _by_target_ids(self, logits: torch.Tensor) -> torch.Tensor:
        """Return a copy in float32 with a column for each of the target's ids. One that the drafter lacks is -inf."""
        if logits.shape[-1] == self.vocab_size:
            return logits.to(torch.float32, copy=True)
        wide = logits.new_full((len(logits), self.vocab_size), -math.inf, dtype=torch.float32)
        return wide.index_copy_(1, self._column_ids(logits), logits.float())

    def logits(self, raw: torch.Tensor) -> torch.Tensor:
        """Return the logits to draft from, given the drafter's own [rows, vocabulary]."""
        logits = raw[:, : self.vocab_size]
        if self.draft_logits is None:
            return logits
        with blame("draft_logits"):
            changed = self.draft_logits(given := self._by_target_ids(logits))
        if not isinstance(changed, torch.Tensor) or changed.shape != given.shape:
            raise SimlabError(f"draft_logits must return a tensor of the shape that it gets, here {[*given.shape]}.")
        return changed if changed.shape == logits.shape else changed[:, self._column_ids(logits)]

    def scores(
        self, model: Model, run: Callable[[], torch.Tensor], wanted: Container[str] | None = None
    ) -> TokenScores:
        """Return the scores of `run`, which gives a draft model's logits. By default all the signals are `wanted`."""
        if not any(wanted is None or name in wanted for name in self.own_widths):
            return TokenScores(self.logits(run().flatten(0, -2)))
        with _inputs_of(model.module.get_output_embeddings()) as inputs:
            raw = run().flatten(0, -2)
        if not inputs:
            raise SimlabError(f"'{model.name}' does not call its output layer, so its hidden state cannot be read.")
        return TokenScores(self.logits(raw), torch.cat(inputs)[-len(raw) :])

    @cached_property
    def _parameters(self) -> list[str]:
        assert self.signals
        return list(inspect.signature(getattr(self.signals, "forward", self.signals)).parameters)

    def own_signals(self, scores: TokenScores, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the user's signals of these drafted `tokens`, each as [rows] or [rows, numbers]."""
        assert self.signals and scores.hidden is not None
        named = {"tokens": tokens.clone()} if "tokens" in self._parameters else {}
        named |= {"logits": self._by_target_ids(scores.logits)} if "logits" in self._parameters else {}
        takes_hidden = not self._parameters or self._parameters[0] not in _BY_NAME
        with blame("The function of signals"):
            values = self.signals(*[scores.hidden.to(torch.float32, copy=True)] if takes_hidden else [], **named)
            tensors = (
                {name: torch.as_tensor(rows) for name, rows in values.items()} if isinstance(values, Mapping) else {}
            )
        if not tensors or any(rows.ndim not in (1, 2) or len(rows) != len(tokens) for rows in tensors.values()):
            raise SimlabError(
                "The function of signals must return named tensors with a row for each row that it gets, as in "
                '{"keep": head(hidden).sigmoid()}.'
            )
        return {name: rows.float().squeeze(1) if rows.ndim > 1 else rows.float() for name, rows in tensors.items()}

    def _plain_signal(self, name: str, probs: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        if name == "confidence":
            return probs.gather(-1, columns[:, None])[:, 0]
        if name == "entropy":
            return -(probs * probs.clamp(min=1e-30).log()).sum(-1).clamp(max=0)
        if name == "top10_mass":
            return probs.topk(min(10, probs.shape[-1])).values.sum(-1).clamp(max=1)
        top = probs.topk(min(self.keep_top, probs.shape[-1]))
        values, filler = (top.values, 0) if name == "top_probs" else (self._column_ids(probs)[top.indices], -1)
        return torch.nn.functional.pad(values, (0, self.keep_top - values.shape[-1]), value=filler)

    def describe(self, scores: TokenScores, probs: torch.Tensor, columns: torch.Tensor) -> DraftColumns:
        """Return the tokens at these `columns` of `probs`, with all the signals that a trace keeps."""
        signals = {name: self._plain_signal(name, probs, columns) for name in self._plain_widths}
        if self.draft_logits and signals["confidence"].isnan().any():
            raise SimlabError("The logits that draft_logits returns are NaN, or leave no token to draft.")
        check_not_nan(signals["confidence"], "drafter")
        tokens = self._column_ids(probs)[columns]
        if self.own_widths:
            signals |= self.own_signals(scores, tokens)
        for name in self.own_widths:
            if name not in signals or not signals[name].isfinite().all():
                raise SimlabError(f"The signal '{name}' is missing or not finite for some of the drafted tokens.")
        return {"draft": tokens.tolist(), **{name: signals[name].tolist() for name in self.widths}}

    def ranks(self, scores: TokenScores, tokens: list[int]) -> list[int]:
        """Return how many tokens the drafter puts above each of these. One that it cannot draft comes last."""
        logits = self._by_target_ids(scores.logits)
        theirs = logits.gather(-1, torch.tensor(tokens, device=logits.device)[:, None])
        return torch.where(theirs[:, 0] > -math.inf, (logits > theirs).sum(-1), self.vocab_size).tolist()

    def draft_one(
        self, scores: TokenScores, sampling: Sampling, random: np.random.Generator, wanted: Container[str]
    ) -> tuple[torch.Tensor, dict[str, Any], torch.Tensor | None]:
        """Draft one live token. A live run is timed, so nothing unneeded is computed.

        Return the token's id, its `wanted` signals, and the distribution if the token was sampled.
        """
        names, sampled = [name for name in self._plain_widths if name in wanted], sampling.samples_drafts
        probs = sampling.draft_distribution(scores.logits) if sampled or names else scores.logits
        column = draw(probs, [random.random()]) if sampled else probs.argmax(-1)
        token, signals = self.target_ids(column), {name: self._plain_signal(name, probs, column) for name in names}
        if any(name in wanted for name in self.own_widths):
            signals |= {name: rows for name, rows in self.own_signals(scores, token).items() if name in wanted}
        return token, {name: rows.tolist()[0] for name, rows in signals.items()}, probs if sampled else None
