"""DSpark, in the layouts of DeepSpec and of speculators: DFlash's layers, a Markov head and a confidence head.

DSpark has DFlash's layers, but each row predicts the next position, so a block of width 7 drafts 7 tokens. A small
*Markov head* then adjusts the logits at each place according to the token before it.

- `markov_rank`, `markov_head_type`: The Markov head is `vanilla`, `gated` or `rnn`; vLLM and llama.cpp run only the
  first. With a rank of 0 there is none, which is what DeepSpec calls DFlash.
- `enable_confidence_head`: The head also estimates the chance that each token is accepted, given that those before it
  are. Policies read this as the signal `acceptance`, while `confidence` stays the token's probability.
- `sample_from_anchor`: If false, each mask predicts its own position, as in DFlash. speculators' layout must state this
  key, because speculators and vLLM have opposite defaults.

DSpark heads whose layers are not Qwen3's, such as those for Gemma 4 and DeepSeek-V4, are refused.
"""

from typing import Any

import torch
from torch import nn

from simlab.recording.models.heads.base import Checkpoint
from simlab.recording.models.heads.dflash import DFlash
from simlab.recording.models.model import Model

_Step = tuple[torch.Tensor, torch.Tensor | None]


class _Markov(nn.Module):
    """A module that shifts a position's logits by the previous token, through a code of `rank` numbers."""

    def __init__(self, vocab_size: int, scored: int, rank: int, size: int) -> None:
        super().__init__()
        self.markov_w1, self.markov_w2 = nn.Embedding(vocab_size, rank), nn.Linear(rank, scored, bias=False)

    def mix(self, code: torch.Tensor, outputs: torch.Tensor, state: torch.Tensor | None) -> _Step:
        """Return the input of `markov_w2`, given the previous token's code, and the state for the next position."""
        return code, None


class _GatedMarkov(_Markov):
    def __init__(self, vocab_size: int, scored: int, rank: int, size: int) -> None:
        super().__init__(vocab_size, scored, rank, size)
        self.gate_proj = nn.Linear(size + rank, rank)

    def mix(self, code: torch.Tensor, outputs: torch.Tensor, state: torch.Tensor | None) -> _Step:
        return code * self.gate_proj(torch.cat([outputs, code], -1)).sigmoid(), None


class _RecurrentMarkov(_Markov):
    def __init__(self, vocab_size: int, scored: int, rank: int, size: int) -> None:
        super().__init__(vocab_size, scored, rank, size)
        self.joint_proj = nn.Linear(2 * rank + size, 3 * rank)

    def mix(self, code: torch.Tensor, outputs: torch.Tensor, state: torch.Tensor | None) -> _Step:
        state = torch.zeros_like(code) if state is None else state
        kept, new, read = self.joint_proj(torch.cat([state, code, outputs], -1)).chunk(3, -1)
        return read.tanh(), torch.lerp(new.tanh(), state, kept.sigmoid())


_MARKOV_HEADS = {"vanilla": _Markov, "gated": _GatedMarkov, "rnn": _RecurrentMarkov}


class DSpark(DFlash):
    """A DSpark head. Its signal `acceptance` estimates the chance that a token is accepted if the earlier ones are."""

    method = "dspark"
    known_keys = DFlash.known_keys | {
        "markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov",
        "dspark_bonus_anchor",
    }  # fmt: skip

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        # DeepSeek-V4's head has the same architecture name as SpecForge's Qwen3 heads, but different layers.
        shared = checkpoint.variant == "DSparkDraftModel" and checkpoint.config.get("model_type") == "qwen3"
        return shared or checkpoint.variant in ("dspark", "Qwen3DSparkModel")

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        super().__init__(checkpoint, target)
        settings, size = self.settings, self.config.hidden_size
        checkpoint.require("block_size", settings)
        if checkpoint.is_speculators:  # If the key is absent, speculators takes it as true and vLLM as false.
            checkpoint.require("sample_from_anchor")
        self.from_anchor = settings.get("sample_from_anchor") is not False
        if self.from_anchor and settings.get("dspark_bonus_anchor"):
            raise self.unsupported("dspark_bonus_anchor without sample_from_anchor = false")

        self.markov_head: _Markov | None = None
        rank = int(checkpoint.require("markov_rank", settings))
        self.markov_type = kind = str((rank and settings.get("markov_head_type")) or "vanilla").lower()
        if rank:
            if kind not in _MARKOV_HEADS:
                raise self.unsupported(f"a Markov head of the type '{kind}'")
            self.markov_head = _MARKOV_HEADS[kind](self.config.vocab_size, self.lm_head.out_features, rank, size)
        if settings.get("enable_confidence_head"):
            self.signals = ("acceptance",)
            self.confidence_reads_code = bool(rank and checkpoint.require("confidence_head_with_markov", settings))
            inputs = size + rank if self.confidence_reads_code else size
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(inputs, 1)})

    def header_fields(self) -> dict[str, Any]:
        variant = {} if self.markov_type == "vanilla" else {"variant": f"dspark-{self.markov_type}"}
        return super().header_fields() | variant

    def first_carried(self, outputs: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor | None:
        """Feed the recurrent head even an anchor that drafts nothing, as speculators trains it over every row."""
        if self.from_anchor or self.markov_head is None:
            return None
        return self.markov_head.mix(self.markov_head.markov_w1(anchors), outputs, None)[1]

    def refine(
        self, logits: torch.Tensor, outputs: torch.Tensor, previous: torch.Tensor, carried: torch.Tensor | None
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor], torch.Tensor | None]:
        if self.markov_head is not None:
            code = self.markov_head.markov_w1(previous)
            mixed, carried = self.markov_head.mix(code, outputs, carried)
            logits = logits + self.markov_head.markov_w2(mixed)
        if not self.signals:
            return logits, {}, carried
        features = torch.cat([outputs, code], -1) if self.confidence_reads_code else outputs
        return logits, {"acceptance": self.confidence_head["proj"](features)[:, 0].float().sigmoid()}, carried
