"""Tiny random checkpoints, saved as folders so that they load the way users' models do."""

import json
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import simlab

WORDS = ["<pad>", "<eos>", "<unk>", "<mask>", *(f"w{index}" for index in range(20))]
PROMPTS = ["w1 w2 w3", "w4", "w5 w6 w7 w8 w9 w1 w5 w6", "w3 w3 w9 w12", "w7 w1 w0 w15 w16 w2 w2 w11 w4 w19 w7"]
_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_ATTENTION = _SMALL | {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_LATENT = _SMALL | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 6}
_LATENT |= {
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    **_EXPERTS,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {
    f"linear_{name}": size
    for name, size in {"key_head_dim": 8, "value_head_dim": 8, "num_key_heads": 2, "num_value_heads": 4}.items()
}
ARCHITECTURES = {
    "llama": _ATTENTION,
    "qwen3": _ATTENTION,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "mistral": _ATTENTION | {"sliding_window": 6},
    "gemma2": _ATTENTION | {"sliding_window": 5},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": _SMALL | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _ATTENTION | _HYBRID | _DELTA,
    "falcon_h1": _ATTENTION
    | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1},
    "deepseek_v32": _LATENT | {"first_k_dense_replace": 1, "index_topk": 64, "index_head_dim": 8, "index_n_heads": 2},
    "gpt_oss": _ATTENTION | {"sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": _ATTENTION
    | {"attention_chunk_size": 6, "num_local_experts": 2, "intermediate_size_mlp": 32, "no_rope_layer_interval": 2},
    "gemma4_text": _ATTENTION
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 5}
    | {
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 24,
        "hidden_size_per_layer_input": 4,
    },
    "minimax": _ATTENTION | _HYBRID | {"num_local_experts": 2, "block_size": 4},
}


def tokenizer(words=WORDS):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "unk", "mask")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


class Zoo:
    def __init__(self, folder):
        self.folder = folder

    def _save(self, name, module, words=WORDS):
        module.save_pretrained(self.folder / name)
        tokenizer(words).save_pretrained(self.folder / name)
        return self.folder / name

    def _causal(self, kind, noise, padding=0, favourite=0.0):
        torch.manual_seed(1)
        ids = {"eos_token_id": 1, "pad_token_id": 0, "bos_token_id": None, "tie_word_embeddings": False}
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=len(WORDS), initializer_range=0.25, **ids, **ARCHITECTURES.get(kind, _ATTENTION)
        )
        module = transformers.AutoModelForCausalLM.from_config(config)
        with torch.no_grad():
            for weights in module.parameters():
                weights += noise * 0.25 * torch.randn_like(weights)
            head = module.get_output_embeddings().weight
            head *= 2
            head[:4] *= 0.6  # so that most outputs reach the budget
            if favourite:  # one dimension is a constant, and it favours one word, which makes runs of easy tokens
                module.get_input_embeddings().weight[:, 0] = 4
                for layer in module.model.layers:
                    layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
                head[:, 0] = 0
                head[9, 0] = favourite
        if padding:
            module.resize_token_embeddings(len(WORDS) + padding, mean_resizing=False)
            module.get_output_embeddings().weight.data[len(WORDS) :] = 0
        return module

    @cache  # noqa: B019
    def path(self, kind="llama", noise=0.0, padding=0):
        return self._save(f"{kind}-{noise}-{padding}", self._causal(kind, noise, padding))

    @cache  # noqa: B019
    def pair(self, kind="llama"):
        return simlab.Model(self.path(kind)), simlab.Model(self.path(kind, 0.08))

    @cache  # noqa: B019
    def block_pair(self, back_end):
        twin = self._causal("llama", 0)  # Qwen2's layers without their biases, which takes any tokenizer
        twin.load_state_dict(self._causal("qwen2", 0, favourite=9).state_dict(), strict=False)
        target = simlab.Model(self._save(f"target-{back_end}", twin))
        if back_end == "fast-dllm":
            path = self._save("dllm", self._causal("qwen2", 0.05, favourite=10))
            own = {"model_type": "Fast_dLLM_Qwen", "architectures": ["Fast_dLLM_QwenForCausalLM"], "mask_token_id": 3}
            own["auto_map"] = {"AutoConfig": "configuration.Missing", "AutoModelForCausalLM": "modeling.Missing"}
            (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | own))
            return target, simlab.Model(path)
        torch.manual_seed(2)
        words = WORDS[:4] + WORDS[:3:-1]  # the same words under other ids
        module = transformers.BertForMaskedLM(
            transformers.BertConfig(vocab_size=len(words), initializer_range=0.25, **_SMALL)
        )
        module.cls.predictions.bias.data[words.index(WORDS[9])] = 4
        return target, simlab.Model(self._save("masked", module, words))

    @cache  # noqa: B019
    def with_vision(self, kind):
        """A model that also takes images, and that transformers does not list among its causal language models."""
        torch.manual_seed(3)
        text = _ATTENTION | {"vocab_size": len(WORDS), "initializer_range": 0.25, "eos_token_id": 1, "pad_token_id": 0}
        vision = {"hidden_size": 16, "intermediate_size": 16}
        if kind == "mistral3":
            text |= {"model_type": "ministral3"}
            vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
        else:
            text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
            vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
        config = transformers.AutoConfig.for_model(
            kind, text_config=text, vision_config=vision, tie_word_embeddings=False
        )
        module = transformers.AutoModelForImageTextToText.from_config(config)
        target = self._save(f"{kind}-target", module)
        module.get_output_embeddings().weight.data += 0.3 * module.get_output_embeddings().weight.roll(1, 0)
        return simlab.Model(target), simlab.Model(self._save(f"{kind}-drafter", module))

    def stranger(self):
        return self._save("stranger", self._causal("llama", 0), WORDS[:4] + [f"x{index}" for index in range(20)])


def plain_logits(model, tokens):
    """With no cache, no batch and no tree."""
    with torch.no_grad():
        return model.module(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def tokens_of(trace):
    """Each request's id, output, spine and branches, without the signals."""
    return [
        (r["id"], r["output"], r.get("draft"), {at: b["draft"] for at, b in r.get("branches", {}).items()})
        for r in trace.requests()
    ]
