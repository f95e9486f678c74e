"""The roofline's reading of a config, against the models and caches that transformers builds from it."""

import contextlib
import copy
import itertools
import json
import re
import warnings

import pytest

import simlab
from simlab.hardware.shapes import CHECKED_FAMILIES, read_shape

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from tiny_models import ARCHITECTURES  # noqa: E402

# What these families' default configs leave open.
NEEDED = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "lfm2_moe": {"layer_types": ["conv", "conv", "conv", "full_attention"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8, "head_dim": 128},
}
# Switches that the defaults leave off, and the older keys that published checkpoints hold.
VARIANTS = [
    ("gemma4_text", {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704, "attention_k_eq_v": True, "global_head_dim": 512, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}, ["layer_types", "per_layer_config"]),
    ("gemma4_text", {"num_kv_shared_layers": 12, "use_double_wide_mlp": True}, []),
    ("llama4_text", {"interleave_moe_layer_step": 2, "num_local_experts": 128}, ["moe_layers", "layer_types", "no_rope_layers"]),
    ("ernie4_5_moe", {"moe_layer_start_index": 3, "moe_layer_end_index": -1, "moe_layer_interval": 2, "moe_num_shared_experts": 0}, []),
    ("jamba", {"num_experts": 1, "num_experts_per_tok": 1, "mamba_dt_rank": "auto", "attn_layer_period": 14, "attn_layer_offset": 7}, []),
    ("deepseek_v4", {"num_hidden_layers": 8, "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 0]}, ["layer_types", "mlp_layer_types", "compress_rates"]),
    ("qwen3_next", {"full_attention_interval": 3, "mlp_only_layers": [0, 1, 5], "decoder_sparse_step": 2}, ["layer_types"]),
    ("kimi_linear", {"num_hidden_layers": 5, "first_k_dense_replace": 1, "linear_attn_config": {"full_attn_layers": [4, 5], "kda_layers": [1, 2, 3], "head_dim": 64, "num_heads": 16}}, ["layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads"]),
    ("nemotron_h", {"num_hidden_layers": 9, "hybrid_override_pattern": "MEM*EM-ME", "moe_latent_size": 1024}, ["layers_block_type"]),
    ("bamba", {"attn_layer_indices": [9, 18, 27]}, []),
    ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0, "layer_types": ["mamba", "attention"] * 16}, []),
    ("lfm2", {"full_attn_idxs": [2, 5, 8], "block_ff_dim": 6656}, ["layer_types", "intermediate_size"]),
]  # fmt: skip


def built_weights(config):
    """Of the routed experts, and of all else that a pass reads. A pass only looks rows up in an embedding."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    layers = {name: layer for name, layer in model.named_modules() if not isinstance(layer, torch.nn.Embedding)}
    sizes = {f"{name}.": sum(p.numel() for p in layer.parameters(recurse=False)) for name, layer in layers.items()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    return sum(sizes.values()) - experts + config.vocab_size * config.hidden_size, experts


def check_weights(stored, config):
    with warnings.catch_warnings(action="error", category=simlab.SimlabWarning):
        shape = read_shape(stored)
    assert (shape.dense_weights, shape.expert_weights) == pytest.approx(built_weights(config), rel=0.015)
    assert (shape.active_share > 0) == (shape.expert_weights > 0)


@pytest.mark.parametrize("family", CHECKED_FAMILIES)
def test_weights_equal_those_that_transformers_builds(family):
    whole = transformers.AutoConfig.for_model(family, **NEEDED.get(family, {}))
    check_weights(json.loads(whole.to_json_string()), whole.get_text_config(decoder=True))


@pytest.mark.parametrize(("family", "changed", "absent"), VARIANTS, ids=[variant[0] for variant in VARIANTS])
def test_published_variants(family, changed, absent):
    usual = transformers.AutoConfig.for_model(family).to_dict()
    stored = {name: value for name, value in usual.items() if name not in absent} | changed
    config = transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(stored))
    check_weights(stored, config)
    assert read_shape(stored) == read_shape(config.to_dict())


@pytest.mark.parametrize("kind", sorted(ARCHITECTURES.keys() - {"minimax"}))  # MiniMax has a cache class of its own
def test_caches_are_as_large_as_those_of_transformers(models, kind):
    model, context = models.pair(kind)[0], 40
    with torch.no_grad():
        layers = model.module(torch.full((1, context), 5), use_cache=True).cache.layers
    if kind == "gemma4_text":  # its last two layers read the caches of the first two
        layers = layers[:2] * 2
    values = states = 0
    for layer in layers:
        if getattr(layer, "keys", None) is not None:  # a sliding layer stores one token fewer than it reads
            tokens = layer.keys.shape[2]
            values += (layer.keys.numel() + layer.values.numel()) // tokens * (tokens + (tokens < context))
        values += sum(held.numel() for held in getattr(layer, "compressed_states", {}).values())
        for name in ("conv_states", "recurrent_states"):
            states += sum(held.numel() for held in getattr(layer, name, {}).values() if held is not None)
    shape = read_shape(model.name)
    assert shape.state_values == states and shape.cache_bytes(context) == 2 * values + 8 * states


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gpt_oss", "cohere2", "mistral", "qwen2", "llama4_text"])
def test_windows_are_found_without_a_list_of_layer_types(family):
    config = transformers.AutoConfig.for_model(family)
    stored = {name: value for name, value in config.to_dict().items() if name != "layer_types"}
    assert len(read_shape(stored).windows) == sum(transformers.DynamicCache(config=config).is_sliding)


LLAMA = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100}
GROUPS = {"input_activations": {"num_bits": 8}, "weights": {"num_bits": 4, "group_size": 128}}


@pytest.mark.parametrize(
    ("stated", "bits"),
    [
        ({"quant_method": "hqq", "quant_config": {"scale_quant_params": {"nbits": 8}, "weight_quant_params": {"nbits": 4}}}, 4.25),
        ({"quant_method": "hqq", "quant_config": {"self_attn.q_proj": {"weight_quant_params": {"nbits": 3}}}}, 3.25),
        ({"quant_method": "exl2", "bits": 4.65, "head_bits": 6}, 4.65),
        ({"quant_method": "exl3", "bits": 3.0}, 3.25),
        ({"quant_method": "awq", "w_bit": 4}, 4.25),
        ({"model.layers.0.mlp.gate": {"bits": 8}, "bits": 4, "group_size": 64}, 4.25),
        ({"quant_method": "compressed-tensors", "config_groups": {"group_0": GROUPS}, "kv_cache_scheme": {"num_bits": 8}}, 4.25),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, 4.25),
        ({"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True, "bnb_4bit_quant_type": "fp4"}, 8),
        ({"quant_method": "quanto", "weights": "int2", "activations": "int8"}, 2.25),
        ({"quant_method": "torchao", "quant_type": {"default": {"_type": "Int4WeightOnlyConfig"}}}, 4.25),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, 4.25),
        ({"quant_method": "fp8", "fmt": "e4m3"}, 8),
    ],
)  # fmt: skip
def test_bits_as_each_quantiser_states_them(stated, bits, recwarn):
    assert read_shape(LLAMA | {"quantization_config": stated}).bits == bits and not recwarn


def test_experts_may_be_quantised_apart():
    sparse = LLAMA | {"num_local_experts": 8, "num_experts_per_tok": 2}
    spared = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "*.router", "lm_head"]}
    for config, dense_bits in (
        (sparse | {"quantization_config": spared}, 16),
        (sparse | {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}, 8),
    ):
        shape = read_shape(config)
        assert 8 * shape.weight_bytes(0.5) == dense_bits * shape.dense_weights + 4.25 * shape.expert_weights / 2


def test_what_is_not_known_is_said():
    with pytest.warns(simlab.SimlabWarning, match="not checked for the family 'novel'"):
        read_shape(LLAMA | {"model_type": "novel"})
    with pytest.warns(simlab.SimlabWarning, match="8 is assumed"):
        read_shape(LLAMA | {"quantization_config": {"quant_method": "novel"}})
    for changed, message in (
        ({"layer_types": ["full_attention", "wavelet"]}, "the type 'wavelet'"),
        ({"layer_types": ["full_attention"]}, "types of 1 layers"),
        ({"layer_types": "full_attention"}, "must be a list"),
        ({"intermediate_size": [64]}, "has 1 entries"),
        ({"num_hidden_layers": 10**9}, "the limit is"),
    ):
        with pytest.raises(simlab.SimlabError, match=message):
            read_shape(LLAMA | changed)


@pytest.mark.parametrize(("family", "changed", "absent"), VARIANTS, ids=[variant[0] for variant in VARIANTS])
def test_a_damaged_config_gives_a_profile_or_a_message(family, changed, absent):
    usual = transformers.AutoConfig.for_model(family, num_hidden_layers=6).to_dict()
    stored = {name: value for name, value in usual.items() if name not in absent} | changed
    for name, value in itertools.product(stored, (None, 0, -3, 2.5, "x", True, [], [[1]], {"a": 1}, 1e300)):
        with contextlib.suppress(simlab.SimlabError):
            assert simlab.roofline_profile(stored | {name: value}, None, "l40s").target_ms > 0


SMALL = {
    "model_type": "qwen2_moe", "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 500,
    "num_key_value_heads": 2, "intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48, "mlp_only_layers": [0],
}  # fmt: skip


def small_models_matrices():
    """Each matrix of SMALL under its name in a checkpoint, with its weights."""
    found = {"lm_head": 64 * 500}
    for layer in range(4):
        sizes = {f"self_attn.{name}_proj": 64 * (32 if name in "kv" else 64) for name in "qkvo"}
        networks = {"mlp.shared_expert": 48} | {f"mlp.experts.{n}": 32 for n in range(4)} if layer else {"mlp": 96}
        sizes |= {
            f"{one}.{name}_proj": 64 * width for one, width in networks.items() for name in ("gate", "up", "down")
        }
        found |= {
            f"model.layers.{layer}.{name}": size for name, size in (sizes | {"mlp.gate": 256 * bool(layer)}).items()
        }
    return found


@pytest.mark.parametrize(
    ("key", "entries", "meant"),
    [
        ("ignore", ["lm_head"], "lm_head"),
        ("ignore", ["re:.*self_attn.*", "re:.*mlp.gate$", "re:visual.*"], r"self_attn|mlp\.gate$"),
        ("ignore", [r"re:model\.layers\.[01]\..*", "re:.*shared_expert.*"], r"layers\.[01]\.|shared"),
        ("ignore", [f"model.language_model.layers.{n}.self_attn.o_proj" for n in (0, 3)], r"[03]\.self_attn\.o"),
        ("modules_to_not_convert", ["mlp.gate", "down_proj", "model.visual"], r"mlp\.gate$|down_proj"),
        ("exclude_modules", ["model.layers.2.self_attn*", "*lm_head"], r"2\.self_attn|lm_head"),
        ("ignored_layers", ["model.layers.3"], r"layers\.3\."),
        ("ignore", ["mtp.layers.0.self_attn.q_proj", "model.visual.blocks.0.mlp"], "nothing"),
    ],
)
def test_what_a_quantiser_ignores_keeps_its_bits(key, entries, meant):
    shape = read_shape(SMALL | {"quantization_config": {"quant_method": "fp8", key: entries}})
    expected = sum(size * (2 if re.search(meant, name) else 1) for name, size in small_models_matrices().items())
    assert shape.weight_bytes(1) == pytest.approx(expected)


@pytest.mark.parametrize("pattern", ["re:(", "re:(.*)*x", "re:.*.*.*.*.*.*x"])
def test_a_pattern_that_cannot_be_matched_quickly_is_refused(pattern):
    config = SMALL | {"quantization_config": {"bits": 4, "ignore": [pattern]}}
    with pytest.raises(simlab.SimlabError, match="Give --bits"):
        read_shape(config)
    assert read_shape(config, 4).bits == 4
