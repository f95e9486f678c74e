"""The kinds of drafter that have a model, and the set-up that pairs one with its target."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import combinations
from typing import Any

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_REQUEST_TOKENS
from simlab.drafters.trees import NO_TREES
from simlab.recording.drafters.base import DraftSettings, ModelDrafter
from simlab.recording.drafters.diffusion import FastDllmDrafter, MaskedDrafter
from simlab.recording.drafters.draft_model import DraftModel
from simlab.recording.drafters.head import HeadDrafter
from simlab.recording.models.devices import synchronise
from simlab.recording.models.model import Model, as_model
from simlab.recording.models.sampling import Sampling
from simlab.recording.plan import Drafters, named_drafters

# The first kind that recognises a checkpoint takes it. DraftModel recognises any, so it stays last.
KINDS: list[type[ModelDrafter]] = [HeadDrafter, FastDllmDrafter, MaskedDrafter, DraftModel]


def kind_of(model: Model) -> type[ModelDrafter]:
    return next(kind for kind in KINDS if kind.recognises(model))


def drafter_models(drafters: Drafters, dtype: str, device: str) -> dict[str, Model]:
    """Return several drafters as models, by their `named_drafters`. For a single one, return nothing.

    Traces and profiles know a drafter by its model's name, which must not depend on its place in a list.
    """
    is_labelled, named = isinstance(drafters, Mapping), named_drafters(drafters)
    models = {name: as_model(one, dtype, device, name if is_labelled else None) for name, one in named.items()}
    for one, other in combinations(models.values(), 2):
        if one.name == other.name and (one.dtype, one.device) != (other.dtype, other.device):
            raise SimlabError(
                f"Two drafters are called '{one.name}', but differ in dtype or device, so their costs could not be "
                "told apart. Give each a name, as in simlab.Model(model, label=...)."
            )
    return models


class Setup:
    """A target and its drafter, checked against each other. Recording, live runs and profiles all start from one.

    `draft_sampling` is the user's choice, if any.
    """

    def __init__(
        self,
        target: Model,
        drafter: Model | None,
        settings: DraftSettings,
        sampling: Sampling,
        draft_sampling: str | None = None,
    ) -> None:
        self.target, self.settings = target, settings
        if drafter is not None and drafter is not target:
            drafter.target = target
        self.drafter = None if drafter is None else kind_of(drafter)(drafter, target, settings)
        if settings.trees and not (self.drafter and self.drafter.grows_trees):
            raise SimlabError(f"--tree needs another --drafter: {NO_TREES}")
        if (settings.draft_logits or settings.signals) and not self.drafter:
            raise SimlabError("--draft-logits and --signals need a --drafter that has a model.")
        self.sampling = replace(sampling, draft_sampling=draft_sampling or "sample")  # This checks the user's choice.
        cause = self.drafter and self.drafter.greedy_because
        if cause and draft_sampling == "sample":
            raise SimlabError(f"Drafts cannot be sampled, as {cause}. Use --draft-sampling greedy.")
        if cause or self.drafter is None:
            self.sampling = replace(sampling, draft_sampling="greedy")

    def check_length(self, tokens: int, request_id: str, target_runs: bool = True) -> None:
        """Refuse a request that may grow longer than either model can read."""
        if target_runs:
            self.target.check_length(tokens, request_id)
        if self.drafter:  # A tree grows to its full depth, even at the end of the budget.
            beyond = max((shape.steps for shape in self.settings.trees), default=0)
            self.drafter.check_length(tokens + beyond, request_id)

    def position_limit(self) -> int:
        """Return the longest sequence that both models were trained for."""
        limits = (self.target.position_limit, self.drafter.position_limit() if self.drafter else None)
        return min(limit or MAX_REQUEST_TOKENS for limit in limits)

    def synchronise(self) -> None:
        """Wait until both models' work is done."""
        synchronise(self.target.devices | (self.drafter.devices() if self.drafter else set()))

    def header_fields(self) -> dict[str, Any]:
        """Return the fields that describe the drafter and the sampling in a trace's header."""
        drafter: dict[str, Any] = self.drafter.header_fields() if self.drafter else {"kind": "tokens"}
        if isinstance(self.drafter, DraftModel):
            drafter["drafter_recurrent"] = self.drafter.model.is_recurrent
        if self.settings.trees:
            drafter["trees"] = [shape._asdict() for shape in self.settings.trees]
        return drafter | (asdict(self.sampling) if self.sampling.temperature else {})
