"""EAGLE-3, in the layouts of its authors, SpecForge, DeepSpec and speculators.

H[i] is the input of the target's layer i, and N its number of layers.

The head reads H[2], H[N/2] and H[N - 3], unless its config names other layers. The layouts number those differently. A
checkpoint without `embed_tokens` or `lm_head` uses the target's.

- `eagle_config.eagle_aux_hidden_state_layer_ids` (SpecForge), `target_layer_ids` (DeepSpec): The layers to read, where
  i means H[i + 1]. If the list holds N, then i means H[i], and H[N] is the last layer's output before its norm. SGLang
  reads NVIDIA's heads for gpt-oss in that way.
- `eagle_aux_hidden_state_layer_ids` at the top level (speculators): The layers to read, where i means H[i].
- `draft_vocab_size`: The head scores only that many tokens, and its `d2t` table maps them to the target's. Its
  confidences are a softmax over those tokens alone.
- `norm_before_residual`: The residual connection takes the feature after its norm. speculators' layout must state this
  key, because speculators and vLLM have opposite defaults.
- `norm_before_fc`, `fc_norm`: The first norms the target's states together, and the second norms them one by one.
- `norm_output`: The next step reads the output after its norm, as in vLLM and speculators.
"""

from typing import Any

import torch
from torch import nn

from simlab.engines.pairs import LAYER_IDS, Layers
from simlab.recording.models.heads.base import ChainHead, ChainStep, Checkpoint, Visibility
from simlab.recording.models.heads.layers import (
    Layer,
    Rotation,
    check_settings,
    layer_config,
    rms_norm,
    rotary,
    sliding_layers,
    switch_fields,
)
from simlab.recording.models.model import Model

_QWEN3 = ("Eagle3Qwen3ForCausalLM", "Qwen3Eagle3Model")  # These variants normalise their queries and keys.
_VARIANTS = {
    "eagle3", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3MiniMaxM2ForCausalLM",
    "Eagle3Qwen2_5vlForCausalLM", "Eagle3Qwen3vlForCausalLM", *_QWEN3,
}  # fmt: skip
_KNOWN_KEYS = {
    LAYER_IDS, "target_layer_ids", "use_aux_hidden_state", "target_hidden_size", "num_target_layers",
    "draft_vocab_size", "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "logit_scale",
}  # fmt: skip
# NVIDIA's heads state these settings. Only these values run.
_FIXED = {
    "use_input_layernorm_in_first_layer": True, "use_last_layernorm": True, "use_mtp_layernorm": False,
    "next_layer_regular": True, "parallel_draft_step": 1,
}  # fmt: skip


class _FirstLayer(Layer):
    """The first layer, whose attention reads the token's embedding concatenated with the feature."""

    def __init__(self, config: Any, normed: bool, window: int | None, norm_before_residual: bool) -> None:
        super().__init__(config, 0, normed, window, inputs=2 * config.hidden_size)
        self.hidden_norm, self.norm_before_residual = rms_norm(config), norm_before_residual

    def join(
        self, embeddings: torch.Tensor, features: torch.Tensor, rotation: Rotation, view: Visibility
    ) -> torch.Tensor:
        normed = self.hidden_norm(features)
        attended = self.self_attn(torch.cat([self.input_layernorm(embeddings), normed], -1), rotation, view)
        return self.feed_forward((normed if self.norm_before_residual else features) + attended)


class Eagle3(ChainHead):
    method = "eagle3"

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        # The authors' own heads call themselves plain Llamas.
        plain = checkpoint.variant in ("LlamaForCausalLM", "") and "draft_vocab_size" in checkpoint.config
        return plain or checkpoint.variant in _VARIANTS

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        super().__init__(checkpoint, target)
        config, nested = layer_config(checkpoint), checkpoint.config.get("eagle_config") or {}
        self.config, settings = config, checkpoint.config | nested
        if settings.get("ptd_token_id") is not None:
            raise self.unsupported("a mask token, so it is P-EAGLE")
        if checkpoint.is_speculators:  # If the key is absent, speculators takes it as false and vLLM as true.
            checkpoint.require("norm_before_residual")
        count = target.text_config.num_hidden_layers
        self.taps_normed = settings.get("use_aux_hidden_state") is False
        if self.taps_normed:
            self.taps = (count,)
        elif checkpoint.config.get(LAYER_IDS):
            self.taps = tuple(checkpoint.config[LAYER_IDS])
        else:  # SpecForge and DeepSpec name the layers whose outputs are read.
            outputs = nested.get(LAYER_IDS) or settings.get("target_layer_ids") or ()
            # No layer has the count as its index, so a list that holds it names inputs, as SGLang reads gpt-oss's.
            self.taps = tuple(index + (count not in outputs) for index in outputs) or (2, count // 2, count - 3)
        size, tapped = config.hidden_size, settings.get("target_hidden_size") or config.hidden_size
        self.check_target(tapped, config.vocab_size, settings.get("num_target_layers"))

        joined = len(self.taps) * tapped
        self.input_norm = rms_norm(config, joined) if settings.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(rms_norm(config, tapped) for _ in self.taps if settings.get("fc_norm"))
        self.fc = nn.Identity() if self.taps_normed else nn.Linear(joined, size, bias=False)
        normed = checkpoint.variant in _QWEN3 or (checkpoint.is_speculators and config.model_type == "qwen3")
        windows = [config.sliding_window if slides else None for slides in sliding_layers(config)]
        first = _FirstLayer(config, normed, windows[0], bool(settings.get("norm_before_residual")))
        rest = [Layer(config, index, normed, window) for index, window in enumerate(windows) if index]
        self.layers: Any = nn.ModuleList([first, *rest])
        self.embed_tokens = nn.Embedding(config.vocab_size, size)
        self.rotary_emb, self.norm = rotary(config), rms_norm(config)
        self.lm_head = nn.Linear(size, self.reduce_vocabulary(settings.get("draft_vocab_size")), bias=False)
        self.norm_output, self.logit_scale = bool(settings.get("norm_output")), settings.get("logit_scale") or 1

    def check_config(self) -> None:
        check_settings(self.checkpoint, self.config, "eagle_config", _KNOWN_KEYS, _FIXED)

    def header_fields(self) -> dict[str, Any]:
        fields = super().header_fields() | switch_fields(self.config)
        if self.taps_normed:  # The head reads only the final state, so there are no layers to choose.
            return fields
        config = self.checkpoint.config
        layers = Layers(
            read=list(self.taps),
            target_count=self.target.text_config.num_hidden_layers,
            config_ids=config.get(LAYER_IDS),
            target_layer_ids=config.get("target_layer_ids"),
            eagle_config=config.get("eagle_config") or {},
        )
        return fields | {"head_layers": layers.model_dump(exclude_defaults=True)}

    def weight_name(self, stored: str) -> str | None:
        if stored == "mask_hidden":
            raise self.unsupported("the weights mask_hidden, so it is P-EAGLE")
        if stored.startswith("verifier_"):  # speculators stores these copies of the target's weights for training.
            return None
        return super().weight_name(stored.replace("midlayer.", "layers.0."))

    def stored_weights(self) -> dict[str, torch.Tensor]:
        weights = super().stored_weights()
        # The weights decide, as a config's `bias` is often stale.
        if "fc.bias" in weights and isinstance(self.fc, nn.Linear):
            self.fc.bias = nn.Parameter(torch.empty(self.fc.out_features))
        return weights

    def feature(self, states: torch.Tensor) -> torch.Tensor:
        states = self.input_norm(states)
        if self.fc_norm:
            states = torch.cat([norm(part) for norm, part in zip(self.fc_norm, states.chunk(len(self.taps), -1))], -1)
        return self.fc(states)

    def forward(self, tokens: torch.Tensor, features: torch.Tensor, view: Visibility) -> ChainStep:
        rotation, (first, *rest) = self.rotary_emb(features, view.positions), self.layers
        rows = first.join(self.embed_tokens(tokens), features, rotation, view)
        for layer in rest:
            rows = layer(rows, rotation, view)
        normed = self.norm(rows)
        return normed, normed if self.norm_output else rows
