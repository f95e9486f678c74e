"""DFlash, in the layouts of z-lab and of speculators.

DFlash fills in the masks of a block in one pass. In `dflash_config.target_layer_ids`, i means H[i + 1]. In speculators'
`aux_hidden_state_layer_ids`, it means H[i].

A full-attention layer sees the whole block. A sliding layer is causal unless `is_causal` says otherwise. In
speculators' layout that key is `sliding_window_non_causal`, and a head with sliding layers must state it. The window is
measured from each row, as z-lab and vLLM serve it, although speculators trains with the window measured from the
anchor.

DFlash2 and DSpark share these settings:

- `mask_embedding.pt`: The embedding of a mask, in place of the mask token's row. One for each position is refused.
- `rope_is_neox_style`, or else `is_neox_style`: If false, the rotary pairs are neighbours. EAGLE-3 reads only the first
  of these keys.
- `use_gemma_norm`: Every norm scales by 1 + its weight.
"""

from typing import Any

import torch
from torch import nn

from simlab.engines.pairs import LAYER_IDS
from simlab.recording.models.heads.base import Checkpoint, OnePassHead, Visibility
from simlab.recording.models.heads.layers import (
    Layer,
    check_settings,
    layer_config,
    rms_norm,
    rotary,
    sliding_layers,
    switch_fields,
)
from simlab.recording.models.heads.vetting import check_keys
from simlab.recording.models.model import Model

_MASK_FILE = "mask_embedding.pt"
# Related heads have these settings, which change the arithmetic. Only these values run.
_FIXED = {
    "attention_value_scale": 1, "use_aux_hidden_state": True, "attention_mode": "gqa", "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False, "shift_label": False, "pure_draft_prefix_len": 0,
}  # fmt: skip


class DFlash(OnePassHead):
    """A DFlash head. `settings` is its config merged with `dflash_config`, and `config` holds the layers' sizes."""

    method = "dflash"
    flat_rows = True  # The layers take all blocks as one sequence [1, rows, size], and not as [blocks, width, size].
    overflows_float16 = True
    extra_files = (_MASK_FILE,)
    known_keys = {
        "block_size", "sample_from_anchor", "mask_token_id", "target_hidden_size", "num_target_layers", "use_swa",
        "swa_window_size", "draft_vocab_size", "input_embedding_scale", "output_multiplier", "logit_scale",
        "final_logit_softcapping",
    }  # fmt: skip

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.variant in ("dflash", "DFlashDraftModel")

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        super().__init__(checkpoint, target)
        self.config = config = layer_config(checkpoint)
        self.settings = settings = checkpoint.config | (checkpoint.config.get("dflash_config") or {})
        self.width = int(settings.get("block_size") or (8 if checkpoint.is_speculators else 16))
        self.from_anchor = bool(settings.get("sample_from_anchor"))
        self.mask_token = int(checkpoint.require("mask_token_id", settings))
        self.taps, self.taps_normed = self._taps(), not checkpoint.is_speculators
        size, tapped = config.hidden_size, settings.get("target_hidden_size") or config.hidden_size
        self.check_target(tapped, config.vocab_size, settings.get("num_target_layers"))
        if not 0 <= self.mask_token < config.vocab_size:
            raise self.mismatch(f"its mask token {self.mask_token} is outside the target's vocabulary")

        self.fc = nn.Linear(len(self.taps) * tapped, size, bias=False)
        self.layers: Any = nn.ModuleList(self.layer(index, *rule) for index, rule in enumerate(self._attention_rules()))
        self.embed_tokens = nn.Embedding(config.vocab_size, size)
        self.mask_embedding: nn.Parameter | None = None  # Some heads have their own, in place of the mask token's.
        self.rotary_emb, self.hidden_norm, self.norm = rotary(config), rms_norm(config), rms_norm(config)
        self.lm_head = nn.Linear(size, self.reduce_vocabulary(settings.get("draft_vocab_size")), bias=False)
        self.embedding_scale = float(settings.get("input_embedding_scale") or 1)
        self.logit_scale = float(settings.get("output_multiplier") or settings.get("logit_scale") or 1)
        self.logit_cap = float(settings.get("final_logit_softcapping") or 0)

    def check_config(self) -> None:
        if self.checkpoint.is_speculators:
            known = self.known_keys | {"aux_hidden_state_layer_ids", "sliding_window_non_causal"}
        else:
            known = self.known_keys | {"target_layer_ids", "is_causal", "causal"}
        fixed = _FIXED | {"projector_type": self.method, LAYER_IDS: list(self.taps)}  # vLLM prefers that list.
        check_settings(self.checkpoint, self.config, "dflash_config", known, fixed, "use_gemma_norm", "is_neox_style")

    def _taps(self) -> tuple[int, ...]:
        if self.checkpoint.is_speculators:
            return tuple(self.checkpoint.require("aux_hidden_state_layer_ids"))
        outputs = self.settings.get("target_layer_ids")  # The outputs of these layers are read.
        if not outputs:  # By default the head has one tap for each of its layers, spread evenly.
            count, taps = self.checkpoint.require("num_target_layers"), self.config.num_hidden_layers
            outputs = [round(1 + tap * (count - 4) / (taps - 1)) for tap in range(taps)] if taps > 1 else [count // 2]
        return tuple(index + 1 for index in outputs)

    def _attention_rules(self) -> list[tuple[int | None, bool]]:
        """Return each layer's window, and whether the layer is causal within the block."""
        settings, sliding = self.settings, sliding_layers(self.config)
        window = settings.get("swa_window_size") or getattr(self.config, "sliding_window", None)
        if self.checkpoint.is_speculators:  # speculators and vLLM have opposite defaults here.
            causal = [slides and not self.checkpoint.require("sliding_window_non_causal") for slides in sliding]
        else:
            stated = next((settings[key] for key in ("is_causal", "causal") if settings.get(key) is not None), None)
            causal = sliding if stated is None else [bool(stated)] * len(sliding)
        all_slide = settings.get("use_swa") and not any(sliding)
        return [(window if slides or all_slide else None, rule) for slides, rule in zip(sliding, causal)]

    def layer(self, index: int, window: int | None, causal: bool) -> Layer:
        return Layer(self.config, index, True, window, causal)

    def header_fields(self) -> dict[str, Any]:
        causal = all(layer.self_attn.causal for layer in self.layers)
        switches = switch_fields(self.config, vllm_interleaves=not getattr(self.config, "is_neox_style", True))
        return super().header_fields() | switches | ({"causal_block": True} if causal else {})

    def weight_name(self, stored: str) -> str | None:
        return None if stored.startswith("verifier_") else super().weight_name(stored)

    def stored_weights(self) -> dict[str, torch.Tensor]:
        weights, saved = super().stored_weights(), self.checkpoint.pickled(_MASK_FILE)
        if saved is None:
            return weights
        fields = dict(saved) if isinstance(saved, dict) else {"embedding": saved}
        embedding = fields.pop("embedding", None)
        if not isinstance(embedding, torch.Tensor):
            raise self.unsupported(f"a {_MASK_FILE} with no embedding in it")
        fixed = {"mask_token_id": self.mask_token, "per_position": False}
        check_keys(f"{self.checkpoint.name}/{_MASK_FILE}", {key: fields.get(key) for key in fixed}, (), fixed)
        self.mask_embedding = nn.Parameter(torch.empty(self.config.hidden_size))
        return weights | {"mask_embedding": embedding.detach().flatten()}

    def remember(self, states: torch.Tensor, view: Visibility) -> None:
        context = self.hidden_norm(self.fc(states))
        rotation = self.rotary_emb(context, view.positions)
        for layer in self.layers:
            layer.self_attn.remember(context, rotation, view)

    def forward(self, tokens: torch.Tensor, view: Visibility) -> torch.Tensor:
        ids = tokens.view(1, -1) if self.flat_rows else tokens
        rows = self.embed_tokens(ids)
        if self.mask_embedding is not None:
            rows = torch.where(ids[..., None] == self.mask_token, self.mask_embedding, rows)
        rows = rows * self.embedding_scale
        rotation = self.rotary_emb(rows, view.positions)
        for layer in self.layers:
            rows = layer(rows, rotation, view)
        return self.norm(rows).view(*tokens.shape, -1)
