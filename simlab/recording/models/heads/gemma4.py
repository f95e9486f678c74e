"""Gemma 4's assistants, which keep no cache, but attend to the target's keys and values.

Each of its layers attends to the keys and values of the target's last layer of the same kind, among those that keep
their own.

Every step queries from the position of the last token that the target processed, as in vLLM. transformers and llama.cpp
query from one place later, and transformers can also see a rejected token's key, so their drafts can differ from the
recorded ones. With `use_ordered_embeddings`, a step scores only its best clusters of tokens, and its confidence is a
softmax over those alone. `suppress_tokens` in the assistant's generation config is not applied.
"""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from simlab.recording.models.heads.base import ChainHead, ChainStep, Checkpoint, Visibility
from simlab.recording.models.heads.vetting import check_keys, keys_of
from simlab.recording.models.model import Model

_KINDS = ("gemma4", "gemma4_unified")


class _Clusters(nn.Module):
    """Ordered embeddings. The vocabulary is split into equal clusters, and a row scores only its best few."""

    token_ordering: torch.Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.kept = config.centroid_intermediate_top_k
        self.centroids = nn.Linear(config.text_config.hidden_size, config.num_centroids, bias=False)
        self.register_buffer("token_ordering", torch.zeros(config.text_config.vocab_size, dtype=torch.long))

    def forward(self, outputs: torch.Tensor, embeddings: torch.Tensor) -> torch.Tensor:
        scores = self.centroids(outputs)
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(self.kept).indices, True)
        used = chosen.flatten(0, -2).any(0)  # One product over these clusters serves every row.
        tokens = self.token_ordering.long().view(len(used), -1)[used]
        token_scores = (outputs @ embeddings[tokens.flatten()].T).unflatten(-1, tokens.shape)
        logits = outputs.new_full((*outputs.shape[:-1], len(embeddings)), -torch.inf)
        logits[..., tokens] = token_scores.masked_fill(~chosen[..., used, None], -torch.inf)
        return logits


class Gemma4Assistant(ChainHead):
    """An assistant as vLLM runs it: every draft step queries from the position of the target's last processed token."""

    method, has_cache = "mtp", False

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.config.get("model_type") in [f"{kind}_assistant" for kind in _KINDS]

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        super().__init__(checkpoint, target)
        self.config = config = transformers.AutoConfig.for_model(**copy.deepcopy(checkpoint.config))
        text, backbone_size = config.text_config, config.backbone_hidden_size
        self.taps = (target.text_config.num_hidden_layers,)
        if (kind := target.text_config.model_type).removesuffix("_text") not in _KINDS:
            raise self.mismatch(f"it reads the cache of a Gemma 4 model, and the target is of the type {kind}")
        self.check_target(backbone_size, text.vocab_size)
        self.sources = {kind: self._source(text, index) for index, kind in enumerate(text.layer_types)}
        self.windows = {"sliding_attention": text.sliding_window}

        self.model = transformers.AutoModel.from_config(text, attn_implementation="sdpa")
        del self.model.embed_tokens  # Tokens are read by the target's embedding, and this one only scores.
        self.embed_tokens = nn.Embedding(text.vocab_size, backbone_size)
        self.pre_projection = nn.Linear(2 * backbone_size, text.hidden_size, bias=False)
        self.post_projection = nn.Linear(text.hidden_size, backbone_size, bias=False)
        self.scorer = nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.masked_embedding = _Clusters(config) if config.use_ordered_embeddings else None
        self.tied, self.logit_cap = config.tie_word_embeddings, text.final_logit_softcapping

    def check_config(self) -> None:
        name, stored = self.checkpoint.name, self.checkpoint.config
        by_layer = {"per_layer_config", "global_head_dim", "num_global_key_value_heads"}
        check_keys(name, stored, keys_of(type(self.config)), {})
        known = keys_of(type(self.config.text_config)) | by_layer | {"vocab_size_per_layer_input"}
        unused = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}  # Unified models lack these parts.
        check_keys(name, stored.get("text_config") or {}, known, unused)

    def _source(self, text: Any, index: int) -> int:
        """Return the target's layer whose cache layer `index` reads: the last of its kind that stores keys."""
        target, kind = self.target.text_config, text.layer_types[index]
        keepers = target.layer_types[: target.num_hidden_layers - target.num_kv_shared_layers]
        if kind not in keepers:
            raise self.mismatch(f"it reads the cache of a {kind} layer, and the target has none")
        source = max(layer for layer, layer_type in enumerate(keepers) if layer_type == kind)
        for size in ("head_dim", "num_key_value_heads"):
            wanted, actual = getattr(text.per_layer_config[index], size), getattr(target.per_layer_config[source], size)
            if wanted != actual:
                raise self.mismatch(f"its {kind} layers have a {size} of {wanted}, and the target's have {actual}")
        return source

    def weight_name(self, stored: str) -> str | None:
        if stored in ("model.embed_tokens.weight", "lm_head.weight"):
            return "scorer.weight" if stored.startswith("model.") == self.tied else None
        # These never run: the keys are the target's.
        if stored.split(".")[-2:-1] in (["k_proj"], ["v_proj"], ["k_norm"]):
            return None
        return super().weight_name(stored)

    def forward(self, tokens: torch.Tensor, features: torch.Tensor, view: Visibility) -> ChainStep:
        shared, length = {}, len(view.key_positions)
        for kind, source in self.sources.items():
            layer = view.target_cache.layers[source]
            shared[kind] = tuple(part[:, :, :length].to(self.device) for part in (layer.keys, layer.values))
        scale = features.new_tensor(features.shape[-1] ** 0.5)  # The scale is rounded as the target's is.
        outputs = self.model(
            inputs_embeds=self.pre_projection(torch.cat([self.embed_tokens(tokens) * scale, features], -1)),
            attention_mask={kind: view.mask(self.windows.get(kind)) for kind in shared},
            position_ids=view.positions,
            shared_kv_states=shared,
            use_cache=False,
        ).last_hidden_state
        return outputs, self.post_projection(outputs)

    def logits(self, outputs: torch.Tensor) -> torch.Tensor:
        if self.masked_embedding is not None:
            return self.masked_embedding(outputs, self.scorer.weight)
        logits = self.scorer(outputs)
        return (logits / self.logit_cap).tanh() * self.logit_cap if self.logit_cap else logits
