"""Turns logits into tokens, and into the signals that policies read."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from simlab.core.errors import SimlabError, one_of
from simlab.core.limits import check_sampling


@dataclass(frozen=True)
class Sampling:
    """Sampling settings, applied in transformers' order: temperature, top-k, top-p. Temperature 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    draft_sampling: str = "sample"

    def __post_init__(self) -> None:
        one_of("draft sampling", self.draft_sampling, ("sample", "greedy"))
        check_sampling(self.temperature, self.top_p, self.top_k, self.seed)

    @property
    def samples_drafts(self) -> bool:
        return self.temperature > 0 and self.draft_sampling == "sample"

    def generator(self, request_id: str, *stream: int) -> np.random.Generator:
        """Return a generator for one request alone, so that batching, sharding and resuming change nothing."""
        return np.random.default_rng([self.seed, zlib.crc32(request_id.encode()), *stream])

    def distribution(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the distribution to sample from, for logits [rows, vocabulary]."""
        logits = logits.float() / self.temperature
        if 0 < self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -math.inf)
        probs = logits.softmax(-1)
        if self.top_p < 1:
            ordered, order = probs.sort(descending=True)
            ordered = ordered.masked_fill(ordered.cumsum(-1) - ordered >= self.top_p, 0)
            probs = torch.zeros_like(probs).scatter(-1, order, ordered / ordered.sum(-1, keepdim=True))
        return probs

    def draft_distribution(self, logits: torch.Tensor) -> torch.Tensor:
        return self.distribution(logits) if self.samples_drafts else logits.float().softmax(-1)


class Overflow(SimlabError):
    """A model's logits are NaN, which a wider precision may cure."""


def check_not_nan(values: torch.Tensor, role: str) -> None:
    """Refuse NaN in `values`, which come from the logits of the model that has this role."""
    if values.isnan().any():
        raise Overflow(f"The {role}'s logits overflowed to NaN. Use --dtype bfloat16 or float32.")


def draw(weights: torch.Tensor, uniforms: Any) -> torch.Tensor:
    """Draw one token from each row of `weights`, which need not sum to 1, by inverse transform sampling."""
    exact = torch.float32 if weights.device.type == "mps" else torch.float64
    totals = weights.cumsum(-1, dtype=exact)
    points = torch.as_tensor(uniforms, dtype=exact, device=weights.device).clamp(max=1 - torch.finfo(exact).eps)
    tokens = torch.searchsorted(totals, points[:, None] * totals[:, -1:], right=True)[:, 0]
    return tokens.clamp(max=weights.shape[-1] - 1)  # NaN sorts past the end. `check_not_nan` reports it later.
