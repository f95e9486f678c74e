"""A target's own layer for multi-token prediction (MTP), in the layouts of Qwen and of DeepSeek-V3 and GLM.

The layer joins a token's embedding to the target's final state, and runs once for each drafted token, as in vLLM and
llama.cpp.

Qwen keeps the weights under `mtp.*`. DeepSeek-V3 and GLM keep them as one more layer, `model.layers.N.*`.
Experts may be stored apart or stacked. FP8 weights with block scales are widened to the target's precision. simlab
refuses other model types (DeepSeek-V3.2 with its sparse attention among them), more than one MTP layer, and a copy of a
model that has left its MTP weights out.

Engines fill the first row of the head's cache in different ways. simlab joins the first state to the second token, as
transformers does. vLLM zeroes that token's embedding for DeepSeek and GLM, and llama.cpp puts an extra row before it,
for the first token. Later drafts attend to these rows, so a few drafts differ between engines. On the tests' Qwen
checkpoints, whose prompts have at most 11 tokens, leaving out llama.cpp's row changes 9 of 114 four-token drafts, 3 of
them at their first token.
"""

import copy
import importlib
from typing import Any, ClassVar, Self

import torch
from torch import nn

from simlab.core.errors import SimlabError
from simlab.recording.models.heads.base import ChainHead, ChainStep, Checkpoint, Visibility
from simlab.recording.models.heads.vetting import check_keys, keys_of
from simlab.recording.models.model import Model

_COUNT_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")  # Either counts the MTP layers.
_BLOCK_SCALES = "_scale_inv"  # This suffix marks an FP8 matrix's scales, of which each block has one.


def _dequantised(weights: torch.Tensor, scales: torch.Tensor, block: list[int]) -> torch.Tensor:
    spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return weights.float() * spread[: weights.shape[0], : weights.shape[1]]


class _Mtp(ChainHead):
    """One more layer of the target's kind, which reads a token's embedding joined to the target's final state."""

    method, in_target = "mtp", True
    float32_weights = ("gate.e_score_correction_bias",)  # Its differences are too fine for half precision.
    classes: ClassVar[dict[str, tuple[str, str]]]  # Each model type has prefixes for its layer and rotary classes.

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return str(checkpoint.config.get("model_type")).removesuffix("_text") in cls.classes

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        super().__init__(checkpoint, target)
        self.settings = checkpoint.config.get("text_config") or checkpoint.config
        count_key = next((key for key in _COUNT_KEYS if key in self.settings), "")
        count = self.settings.get(count_key, 1)
        if not count:
            raise SimlabError(f"'{target.name}' has no MTP layer: its {count_key} is 0. Give another drafter.")
        if count > 1:  # Each layer would draft one depth, from a separate cache.
            raise self.unsupported(f"{count} MTP layers")
        self.taps = (target.text_config.num_hidden_layers,)

        config = self.config = copy.deepcopy(target.text_config)
        self.describe_layer(config)
        config._attn_implementation = "sdpa"  # sdpa takes any mask.
        kind, size = checkpoint.config["model_type"].removesuffix("_text"), config.hidden_size
        code = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
        stem, rotary = self.classes[kind]
        self.layer = getattr(code, f"{stem}DecoderLayer")(config, 0)
        self.rotary_emb = getattr(code, f"{rotary}RotaryEmbedding")(config)
        self.token_norm, self.state_norm, self.norm = (copy.deepcopy(self.layer.input_layernorm) for _ in range(3))
        self.fc = nn.Linear(2 * size, size, bias=False)
        self.embed_tokens = nn.Embedding(config.vocab_size, size)
        self.lm_head = nn.Linear(size, config.vocab_size, bias=False)

    def check_config(self) -> None:
        """Check the keys that concern MTP. The others describe the target, which transformers runs."""
        own = {key: value for key, value in self.settings.items() if "mtp" in key or "nextn" in key}
        known = keys_of(type(self.config)).union(_COUNT_KEYS)
        check_keys(self.target.name, own, known, {"mtp_use_dedicated_embeddings": False})

    def describe_layer(self, config: Any) -> None:
        """Change a copy of the target's config so that its layer 0 is of the MTP layer's kind."""
        raise NotImplementedError

    def prefixes(self) -> dict[str, str | None]:
        """Map each stored prefix to this module's prefix, or to None to leave it out. The first match counts."""
        raise NotImplementedError

    def weight_name(self, stored: str) -> str | None:
        for prefix, renamed in self.prefixes().items():
            if stored.startswith(prefix):
                return None if renamed is None else super().weight_name(renamed + stored.removeprefix(prefix))
        return None

    def stored_weights(self) -> dict[str, torch.Tensor]:
        weights = super().stored_weights()
        if not weights:
            raise SimlabError(
                f"'{self.target.name}' holds no MTP weights, which fine-tuned and quantised copies often leave out. "
                "Give the checkpoint as its authors published it."
            )
        if block := (self.checkpoint.config.get("quantization_config") or {}).get("weight_block_size"):
            for name in [name for name in weights if name + _BLOCK_SCALES in weights]:
                whole = _dequantised(weights[name], weights.pop(name + _BLOCK_SCALES), block)
                weights[name] = whole.to(self.target.module.dtype)
        self._stack_experts(weights)
        return weights

    def _stack_experts(self, weights: dict[str, torch.Tensor]) -> None:
        """Stack the experts' matrices, which most checkpoints store apart and transformers runs stacked."""
        stem = "layer.mlp.experts"
        if f"{stem}.0.down_proj.weight" not in weights or not hasattr(self.layer.mlp, "experts"):
            return
        for whole, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            experts, rows, columns = getattr(self.layer.mlp.experts, whole).shape
            names = [f"{stem}.{expert}.{part}.weight" for expert in range(experts) for part in parts]
            matrices = {name: weights.pop(name) for name in names if name in weights}
            self._check_weights(matrices, dict.fromkeys(names, torch.empty(rows // len(parts), columns, device="meta")))
            weights[f"{stem}.{whole}"] = torch.cat(list(matrices.values())).view(experts, rows, columns)

    def load(self) -> Self:
        super().load()
        self.config._experts_implementation = self.target.module.config.get_text_config()._experts_implementation
        return self

    def forward(self, tokens: torch.Tensor, features: torch.Tensor, view: Visibility) -> ChainStep:
        rows = self.fc(torch.cat([self.token_norm(self.embed_tokens(tokens)), self.state_norm(features)], -1))
        rotation = self.rotary_emb(rows, view.positions)
        rows = self.norm(self.layer(rows, position_embeddings=rotation, attention_mask=view.mask(), cache=view.cache))
        return rows, rows


class QwenMtp(_Mtp):
    """The MTP layer of Qwen3-Next, and of Qwen3.5 and Qwen3.6, which share their model types."""

    classes = {
        "qwen3_next": ("Qwen3Next", "Qwen3Next"),
        "qwen3_5": ("Qwen3_5", "Qwen3_5Text"),
        "qwen3_5_moe": ("Qwen3_5Moe", "Qwen3_5MoeText"),
    }

    def describe_layer(self, config: Any) -> None:
        config.layer_types = ["full_attention"] * config.num_hidden_layers

    def prefixes(self) -> dict[str, str | None]:
        return {
            "mtp.pre_fc_norm_embedding.": "token_norm.",
            "mtp.pre_fc_norm_hidden.": "state_norm.",
            "mtp.layers.0.": "layer.",
            "mtp.": "",
        }


class DeepSeekMtp(_Mtp):
    """The MTP layer of DeepSeek-V3 and GLM-4 MoE, which store it as the layer after their last."""

    classes = {
        "deepseek_v3": ("DeepseekV3", "DeepseekV3"),
        "glm4_moe": ("Glm4Moe", "Glm4Moe"),
        "glm4_moe_lite": ("Glm4MoeLite", "Glm4MoeLite"),
    }

    def describe_layer(self, config: Any) -> None:
        dense = config.num_hidden_layers < getattr(config, "first_k_dense_replace", 0)
        config.first_k_dense_replace = int(dense)
        config.mlp_layer_types = ["dense" if dense else "sparse"] * config.num_hidden_layers

    def prefixes(self) -> dict[str, str | None]:
        names = {"enorm.": "token_norm.", "hnorm.": "state_norm.", "eh_proj.": "fc.", "shared_head.norm.": "norm."}
        copies = {"embed_tokens.": None, "shared_head.head.": None}  # Engines use the target's weights instead.
        prefixes = names | copies | {"": "layer."}
        return {f"model.layers.{self.taps[0]}.{stored}": renamed for stored, renamed in prefixes.items()}
