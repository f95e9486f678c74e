"""Tiny checkpoints with MTP layers, and Gemma 4 assistants, laid out as they are published.

Each weight is drawn from a seed made of its name, so the files are the same on every machine and need not be stored.
A target's next token depends mostly on its last one. A head passes that token's embedding on, beside noise, which
makes it right about half of the time.
"""

import json
import zlib

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tiny_models import tokenizer

WIDTH, LAYERS = 32, 4
WORDS = ["<pad>", "<eos>", "<unk>", "<mask>", *(f"w{index}" for index in range(92))]
PROMPTS = ["w1 w2 w3 w40 w41", "w4", "w7 w1 w0 w15 w66 w2 w2 w81 w4 w19 w7"]
NEW_TOKENS, DEPTH = 20, 4

_SIZES = {"vocab_size": len(WORDS), "hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": LAYERS}
_COMMON = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
_COMMON |= {"eos_token_id": 1, "pad_token_id": 0, "bos_token_id": 2, "tie_word_embeddings": False, "rms_norm_eps": 1e-6}
_QWEN = _COMMON | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_QWEN_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 32}
_NEXTN = _COMMON | {"num_nextn_predict_layers": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
_NEXTN |= {"n_routed_experts": 12, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
_LATENT |= {"num_key_value_heads": 4}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
_GEMMA = _COMMON | {"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16, "sliding_window": 6}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_GEMMA_EDGE = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": len(WORDS)}
_GEMMA_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


def _assistant(kind="gemma4", text=None, **fields):
    text = _GEMMA | {"hidden_size": 40, "model_type": f"{kind}_text", "tie_word_embeddings": True} | (text or {})
    name = "Gemma4UnifiedAssistantForCausalLM" if "unified" in kind else "Gemma4AssistantForCausalLM"
    common = {"model_type": f"{kind}_assistant", "architectures": [name], "backbone_hidden_size": WIDTH}
    return common | {"text_config": text} | fields


CONFIGS = {
    "qwen": _QWEN | {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]},
    "qwen-moe": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": _QWEN | _QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
        "tie_word_embeddings": False,
    },
    "deepseek": _NEXTN | _LATENT | {"model_type": "deepseek_v3", "rope_theta": 100.0, "rope_scaling": _YARN},
    "glm": _NEXTN | {"model_type": "glm4_moe", "head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "glm-lite": _NEXTN | _LATENT | {"model_type": "glm4_moe_lite"},
    "gemma": {"model_type": "gemma4", "text_config": _GEMMA | _GEMMA_LARGE, "tie_word_embeddings": False},
    "gemma-assistant": _assistant(text=_GEMMA_LARGE),
    "gemma-edge": _GEMMA | _GEMMA_EDGE,
    "gemma-edge-assistant": _assistant(use_ordered_embeddings=True, num_centroids=12, centroid_intermediate_top_k=6),
    "gemma-unified": _GEMMA | {"model_type": "gemma4_unified_text"},
    "gemma-unified-assistant": _assistant("gemma4_unified"),
}
FAMILIES = [name for name in CONFIGS if not name.endswith("-assistant")]
# No reference drafts are stored for this one. As published, its config does not mention its MTP layer.
CONFIGS["qwen-next"] = {key: value for key, value in (_QWEN | _QWEN_EXPERTS).items() if "mtp" not in key} | {
    "model_type": "qwen3_next",
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
}
# vLLM on a CPU takes attention heads of 32 dimensions, and cannot run Qwen's recurrent layers in float32.
CONFIGS["qwen-vllm"] = CONFIGS["qwen"] | {"layer_types": ["full_attention"] * LAYERS, "full_attention_interval": 1}
CONFIGS["glm-vllm"] = CONFIGS["glm"] | {"head_dim": 32, "architectures": ["Glm4MoeForCausalLM"]}
CONFIGS["deepseek-vllm"] = CONFIGS["deepseek"] | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32}
CONFIGS["deepseek-vllm"] |= {
    "architectures": ["DeepseekV3ForCausalLM"],
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}


def _noise(name, *shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def _weight(family, name, shape):
    noise, part = _noise(name, *shape), name.removesuffix(".weight").split(".")[-1]
    gemma = family.startswith("gemma")
    if "norm" in part:
        centre = 0 if family.startswith("qwen") and "linear_attn" not in name else 1  # Qwen scales by 1 + weight
        return (centre + 0.1 * noise) * (0.15 if gemma and part.startswith("post") else 1)
    if part == "layer_scalar":
        return 1 + 0.05 * noise
    if len(shape) == 1:
        return 0.1 * noise
    if part == "embed_tokens":
        return _noise(part, *shape) * (WIDTH**-0.5 if gemma else 1)
    noise = noise * shape[-1] ** -0.5
    if part in ("fc", "eh_proj", "pre_projection"):
        passing = torch.zeros(shape)
        passing[:WIDTH, :WIDTH] = torch.eye(WIDTH)
        return passing + 0.15 * noise
    if part == "lm_head":
        noise[:4] *= 0.6  # so that most outputs reach the budget
    return noise * {"lm_head": 3, "o_proj": 0.3, "out_proj": 0.3, "down_proj": 0.2}.get(part, 1)


def _shapes(fields):
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
    return {name: tuple(weights.shape) for name, weights in module.state_dict().items()}


def _by_expert(weights):
    """Checkpoints hold each expert's matrices apart, where transformers stacks them."""
    apart = {}
    for name, values in weights.items():
        stem, _, part = name.rpartition(".")
        if not stem.endswith(".experts"):
            apart[name] = values
            continue
        parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        for index, expert in enumerate(values):
            apart |= {f"{stem}.{index}.{p}.weight": w.clone() for p, w in zip(parts, expert.chunk(len(parts)))}
    return apart


def weights_of(family, stacked_experts=False):
    fields = CONFIGS[family]
    shapes = _shapes(fields["text_config"] if family == "qwen-moe" else fields)
    last = f"model.layers.{LAYERS - 1}."
    layer = {name.removeprefix(last): shape for name, shape in shapes.items() if name.startswith(last)}
    norm, joining = (WIDTH,), (WIDTH, 2 * WIDTH)
    if family.startswith("qwen"):
        shapes |= {f"mtp.layers.0.{name}": shape for name, shape in layer.items()} | {"mtp.fc.weight": joining}
        shapes |= {f"mtp.{name}.weight": norm for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    elif not family.startswith("gemma"):
        layer |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
        shapes |= {f"model.layers.{LAYERS}.{n}": shape for n, shape in (layer | {"eh_proj.weight": joining}).items()}
    weights = {name: _weight(family, name, shape) for name, shape in shapes.items()}
    if family.startswith("deepseek"):  # it stores the target's embedding and output head a second time
        weights[f"model.layers.{LAYERS}.embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
        weights[f"model.layers.{LAYERS}.shared_head.head.weight"] = weights["lm_head.weight"].clone()
    if family == "qwen-moe":
        weights = {name.replace("model.", "model.language_model."): values for name, values in weights.items()}
        weights["model.visual.merger.norm.weight"] = torch.ones(WIDTH)
    if family.endswith("-assistant"):
        head = weights.pop("lm_head.weight") * 0.3
        head[:, :WIDTH] = _weight(family, "lm_head.weight", (len(WORDS), WIDTH))
        weights["model.embed_tokens.weight"] = head
        if fields.get("use_ordered_embeddings"):
            order = _noise("order", len(WORDS)).argsort()
            weights["masked_embedding.token_ordering"] = order
            weights["masked_embedding.centroids.weight"] = head[order].unflatten(0, (12, -1)).mean(1)
    return weights if stacked_experts else _by_expert(weights)


def write(folder, family, weights=None, **changes):
    """Save the checkpoint `family` in two shards, with `changes` to its config."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | changes))
    weights = weights_of(family) if weights is None else weights
    files = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    tokenizer(WORDS).save_pretrained(folder)
    return folder


def write_pair(folder, family):
    """The target, and what `--drafter` takes for its head."""
    assistant = f"{family}-assistant"
    return write(folder / family, family), write(folder / assistant, assistant) if assistant in CONFIGS else "mtp"
