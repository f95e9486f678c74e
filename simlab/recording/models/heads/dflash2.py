"""DFlash2, in the layouts of z-lab and of speculators: DFlash with convolutions, and a selector among candidates.

DFlash2 adds short causal convolutions around each sublayer, and chooses a block's tokens from left to right. At each
place, a selector takes the `selector_top_k` likeliest tokens and scores them again, given the token before. Only those
can be drafted, so `confidence` is a token's share among them, as in llama.cpp. Variants with a beam, with layers that
have no positions, or with a reduced vocabulary are refused.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from simlab.recording.models.heads.base import Checkpoint, Visibility
from simlab.recording.models.heads.dflash import DFlash
from simlab.recording.models.heads.layers import Layer, Rotation
from simlab.recording.models.model import Model


class _Convolutions(nn.Module):
    """Two causal convolutions along a block, one before a sublayer and one after it.

    Each kernel is a fixed part for each channel, plus an input-dependent part for each group of channels.
    """

    def __init__(self, size: int, taps: int, group: int) -> None:
        super().__init__()
        self.group = group
        self.base_kernel = nn.Parameter(torch.empty(2, taps, size))
        self.kernel_projection = nn.Linear(size, 2 * taps * (size // group), bias=False)

    def _convolve(self, rows: torch.Tensor, fixed: torch.Tensor, dynamic: torch.Tensor) -> torch.Tensor:
        rows, fixed = (part.unflatten(-1, (-1, self.group)) for part in (rows, fixed))
        mixed = torch.zeros_like(rows)
        for back in range(min(len(fixed), rows.shape[1])):
            mixed[:, back:] += (fixed[back] + dynamic[:, back:, back, :, None]) * rows[:, : rows.shape[1] - back]
        return mixed.flatten(-2)

    def around(self, sublayer: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
        """Run `sublayer` between the two convolutions, on rows [blocks, width, size]."""
        dynamic = self.kernel_projection(rows).unflatten(-1, (*self.base_kernel.shape[:2], -1))
        inputs = self._convolve(rows, self.base_kernel[0], dynamic[:, :, 0])
        outputs = sublayer(inputs.flatten(0, 1)[None]).view_as(rows)
        return self._convolve(outputs, self.base_kernel[1], dynamic[:, :, 1])


class _ConvolvedLayer(Layer):
    """A layer over rows [blocks, width, size], since its convolutions stop at the edges of a block."""

    def __init__(self, config: Any, index: int, window: int | None, causal: bool, taps: int, group: int) -> None:
        super().__init__(config, index, True, window, causal)
        self.attention_conv, self.mlp_conv = (_Convolutions(config.hidden_size, taps, group) for _ in range(2))

    def forward(self, rows: torch.Tensor, rotation: Rotation, view: Visibility) -> torch.Tensor:
        normed = self.input_layernorm(rows)
        rows = rows + self.attention_conv.around(lambda flat: self.self_attn(flat, rotation, view), normed)
        return rows + self.mlp_conv.around(self.mlp, self.post_attention_layernorm(rows))


class _Selector(nn.Module):
    """A module that scores how well each candidate follows the token before it."""

    def __init__(self, config: Any, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(config.vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.empty(config.vocab_size, rank))
        self.hidden_projection = nn.Linear(config.hidden_size, rank, bias=False)

    def forward(self, outputs: torch.Tensor, previous: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
        wanted = self.predecessor_codebook[previous] * self.hidden_projection(outputs)
        return (self.successor_codebook[candidates] @ wanted[..., None])[..., 0]


class DFlash2(DFlash):
    flat_rows = False
    known_keys = DFlash.known_keys | {"selector_top_k", "selector_rank", "conv_kernel_size", "conv_group_size"}

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.variant in ("dflash2", "DFlash2DraftModel")

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        super().__init__(checkpoint, target)
        if self.d2t is not None:
            raise self.unsupported("a candidate selector over a reduced vocabulary")
        self.candidates = self._size("selector_top_k")
        if self.candidates > self.config.vocab_size:
            raise self.unsupported(f"more candidates than tokens (selector_top_k = {self.candidates})")
        self.candidate_selector = _Selector(self.config, self._size("selector_rank"))

    def header_fields(self) -> dict[str, Any]:
        return super().header_fields() | {"variant": "dflash2"}

    def _size(self, key: str) -> int:
        size = int(self.checkpoint.require(key, self.settings))
        if size < 1:
            raise self.unsupported(f"the setting {key} = {size}")
        return size

    def layer(self, index: int, window: int | None, causal: bool) -> Layer:
        taps, group = self._size("conv_kernel_size"), self._size("conv_group_size")
        if self.config.hidden_size % group:
            raise self.unsupported(f"a conv_group_size of {group}, no divisor of its hidden size")
        return _ConvolvedLayer(self.config, index, window, causal, taps, group)

    def weight_name(self, stored: str) -> str | None:
        return super().weight_name(stored.replace("_codebook.weight", "_codebook"))  # Both spellings are in use.

    def refine(
        self, logits: torch.Tensor, outputs: torch.Tensor, previous: torch.Tensor, carried: torch.Tensor | None
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor], torch.Tensor | None]:
        """Keep only the candidates, so that a token's confidence is its share among them."""
        scores, candidates = logits.topk(self.candidates)
        scores = scores + self.candidate_selector(outputs, previous, candidates)
        return torch.full_like(logits, -math.inf).scatter_(-1, candidates, scores), {}, None
