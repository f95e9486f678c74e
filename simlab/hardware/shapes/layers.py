"""Count the weights and cache reads of a layer's two parts: the token mixer and the feed-forward network."""

import math
from collections.abc import Callable
from typing import NamedTuple

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_LAYERS
from simlab.core.records import number
from simlab.hardware.shapes.config import Config

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_OLDER_NAMES = {"attention": FULL, "mamba": LINEAR, "*": FULL, "M": LINEAR, "E": "moe", "-": "mlp"}
_COMPRESSIONS = {0: SLIDING, 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
# Where a config gives no period, every n-th layer of these families sees the whole context.
_USUAL_PERIODS = {"gemma2": 2, "gpt_oss": 2, "cohere2": 4, "exaone4": 4, "olmo3": 4, "gemma3n": 5, "gemma3": 6}
_USUAL_PERIODS |= {"gemma4": 6, "qwen3_next": 4, "qwen3_5": 4, "qwen3_5_moe": 4}


def _full_layers(config: Config) -> tuple[Callable[[int], bool], str]:
    """Return a test for the layers that have full attention, and the kind of the other layers."""
    period = _USUAL_PERIODS.get(config.family, 0)
    if (numbers := config.table("linear_attn_config").get("full_attn_layers")) and isinstance(numbers, list):
        return lambda index: index + 1 in numbers, LINEAR
    if config.family in ("bamba", "lfm2") and (places := config.counts("attn_layer_indices", "full_attn_idxs")):
        return places.__contains__, LINEAR if config.family == "bamba" else "conv"
    if config.family in ("mamba", "mamba2", "falcon_mamba", "bamba"):
        return lambda index: False, LINEAR
    if flags := config.counts("attn_type_list"):
        return lambda index: flags[index % len(flags)] == 1, LINEAR
    if every := config.size("attn_layer_period", default=0):
        return lambda index: index % every == config.size("attn_layer_offset", default=0), LINEAR
    if config.get("linear_num_value_heads"):
        every = config.size("full_attention_interval", default=period or 4)
        return lambda index: (index + 1) % every == 0, LINEAR
    if config.get("attention_chunk_size"):
        return lambda index: (index + 1) % config.size("no_rope_layer_interval", default=4) == 0, "chunked_attention"
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return lambda index: True, FULL
    if config.get("use_sliding_window"):
        return lambda index: index < config.size("max_window_layers", default=0), SLIDING
    pattern = config.get("sliding_window_pattern", "_sliding_window_pattern", "global_attn_every_n_layers")
    every = len(pattern) if isinstance(pattern, str) else pattern if isinstance(pattern, int) else period
    return lambda index: every > 0 and (index + 1) % every == 0, SLIDING


def layer_types(config: Config) -> list[str]:
    names = config.listed("layer_types", "layers_block_type") or list(str(config.get("hybrid_override_pattern") or ""))
    layers = config.size("num_hidden_layers", "n_layer", "n_layers", default=len(names) or None)
    if layers > MAX_LAYERS:
        raise SimlabError(f"{config.where} has {layers} layers, and the limit is {MAX_LAYERS}.")
    if ratios := None if names else config.counts("compress_ratios"):
        names = [_COMPRESSIONS.get(ratio, ratio) if isinstance(ratio, int) else ratio for ratio in ratios]
    if names:
        if len(names) < layers and config.family != "nemotron_h":
            raise SimlabError(f"{config.where} gives the types of {len(names)} layers, but has {layers}.")
        return [_OLDER_NAMES.get(str(name), str(name)) for name in names[:layers]]
    if config.family == "falcon_h1":
        return ["hybrid"] * layers
    is_full, other = _full_layers(config)
    return [FULL if is_full(index) else other for index in range(layers)]


class CacheRead(NamedTuple):
    """A pass reads `values` numbers for each token of context, and for at most `tokens` tokens."""

    values: float
    tokens: float = math.inf
    flops: float = 0.0  # Each token in the pass does this much arithmetic on them.


class Mixer(NamedTuple):
    """The sizes of the part of a layer that mixes tokens, such as attention or a recurrence."""

    weights: int
    reads: tuple[CacheRead, ...] = ()
    state_values: int = 0  # This is the size of a recurrent state, which does not depend on the context.


# These families gate the attention's output, which takes a matrix as large as the queries'.
_GATED = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "afmoe", "minicpm5_moe")


def _heads(config: Config) -> int:
    per_layer = config.size("num_attention_heads_per_layer", default=0)
    return per_layer or config.size("num_attention_heads", "n_head", "n_heads")


def _indexer(config: Config, query_inputs: int) -> tuple[int, int]:
    """Return the weights that pick the tokens for sparse attention, and the values that they cache per token."""
    size, heads = config.size("index_head_dim", default=0), config.size("index_n_heads", default=0)
    if not size or config.for_this_layer("indexer_types") == "shared":
        return 0, 0
    return query_inputs * heads * size + config.hidden * (size + heads), size


def _latent_attention(config: Config, window: float) -> Mixer:
    """Size multi-head latent attention, which caches one compressed vector for all heads."""
    hidden, heads, latent = config.hidden, _heads(config), config.size("kv_lora_rank")
    rope, plain, value = (config.size(name) for name in ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
    query, rank, cached = heads * (rope + plain), config.size("q_lora_rank", default=0), latent + rope
    weights = (rank * (hidden + query) or hidden * query) + hidden * (cached + heads * value)
    index_weights, index_values = _indexer(config, rank or hidden)
    seen = min(window, config.size("index_topk", default=0) or math.inf)
    reads = (CacheRead(cached, seen, 2 * heads * (cached + latent)), CacheRead(index_values))
    return Mixer(weights + latent * heads * (plain + value) + index_weights, reads)


def _compressed_attention(config: Config, kind: str) -> Mixer:
    """Size DeepSeek-V4's attention. One vector is key and value for each window token and each earlier group."""
    hidden, size, rank = config.hidden, config.size("head_dim"), config.size("q_lora_rank")
    width, out_rank = _heads(config) * size, config.size("o_lora_rank")
    weights = hidden * (rank + size) + width * (rank + out_rank) + config.size("o_groups") * out_rank * hidden
    reads = [CacheRead(size, config.size("sliding_window"), 4 * width)]
    if kind.endswith(("compressed_attention", "compressed_sparse_attention")):
        sparse = kind == "compressed_sparse_attention"
        group = Config(config.table("compress_rates"), config.where).size(kind, default=4 if sparse else 128)
        index_weights, index_values = _indexer(config, rank) if sparse else (0, 0)
        weights += hidden * (4 * size + 3 * index_values if sparse else 2 * size) + index_weights
        tokens_read = group * config.size("index_topk") if sparse else math.inf
        reads += [CacheRead(size / group, tokens_read, 4 * width / group), CacheRead(index_values / group)]
    return Mixer(weights, tuple(reads))


def _attention(config: Config, kind: str) -> Mixer:
    window = math.inf
    if "sliding" in kind or "chunked" in kind:
        window = config.size("attention_chunk_size" if "chunked" in kind else "sliding_window")
    if config.get("o_lora_rank"):
        return _compressed_attention(config, kind)
    if config.get("kv_lora_rank"):
        return _latent_attention(config, window)
    hidden, heads, is_full = config.hidden, _heads(config), window == math.inf
    size_names = ["global_head_dim", "head_dim"] if is_full else ["head_dim"]
    size = config.size(*size_names, default=hidden // heads)
    keys_are_values = is_full and bool(config.get("attention_k_eq_v"))
    names = ["num_global_key_value_heads", "num_key_value_heads"] if keys_are_values else ["num_key_value_heads"]
    if config.get("new_decoder_architecture"):
        names.append("num_kv_heads")
    groups = config.size(*names, default=1 if config.get("multi_query") else heads)
    groups *= 2 if config.family == "mimo_v2_flash" and not is_full else 1
    value = config.size("v_head_dim", default=size)
    gate = value if config.family in _GATED or config.get("use_attention_gate") else 0
    key_value_width = 0 if _shares_keys(config) else groups * (size if keys_are_values else size + value)
    reads = [CacheRead(groups * (size + value), window, 2 * heads * (size + value))]
    if kind == "indexed_attention":  # Qwen 4 picks tokens by a small key for each group of them.
        index_size, index_groups = config.size("indexer_head_dim"), config.size("indexer_kv_heads")
        key_value_width += index_size * (config.size("indexer_n_heads") + index_groups)
        index_read = CacheRead(index_size * index_groups / config.size("indexer_compress_ratio", default=1))
        reads = [reads[0]._replace(tokens=config.size("indexer_budget")), index_read]
    return Mixer(hidden * (heads * (size + value + gate) + key_value_width), tuple(reads))


def _shares_keys(config: Config) -> bool:
    """Return whether the layer reads an earlier layer's keys and values, and so has no weights to make them."""
    shared = config.size("num_kv_shared_layers", default=0)
    return shared > 0 and config.layer >= config.size("num_hidden_layers") - shared


def _delta_net(config: Config) -> Mixer:
    heads, key_size = config.size("linear_num_value_heads"), config.size("linear_key_head_dim")
    keys, values = config.size("linear_num_key_heads") * key_size, heads * config.size("linear_value_head_dim")
    convolution = (2 * keys + values) * config.size("linear_conv_kernel_dim", default=4)
    return Mixer(config.hidden * (2 * keys + 3 * values + 2 * heads) + convolution, (), key_size * values + convolution)


def _kimi_delta_attention(config: Config) -> Mixer:
    older = Config(config.table("linear_attn_config"), config.where)
    size = older.size("head_dim", default=0) or config.size("linear_head_dim")
    heads = older.size("num_heads", default=0) or config.size("linear_num_heads")
    hidden, width = config.hidden, size * heads
    gate = hidden * width if config.family == "bailing_hybrid" else size * (hidden + width)
    convolution = 3 * width * config.size("linear_conv_kernel_dim", default=4)
    return Mixer(hidden * (4 * width + heads) + 2 * gate + convolution, (), size * width + convolution)


def _mamba(config: Config) -> Mixer:
    hidden, state = config.hidden, config.size("mamba_d_state", "ssm_state_size", "state_size")
    kernel = config.size("mamba_d_conv", "conv_kernel", default=4)
    heads = config.size("mamba_n_heads", "mamba_num_heads", "num_heads", default=0)
    inner = config.size("mamba_d_ssm", default=heads * config.size("mamba_head_dim", default=0))
    inner = inner or hidden * config.size("mamba_expand", "expand", default=2)
    if heads:  # Only Mamba 2 has heads.
        extra = 2 * state * config.size("mamba_n_groups", "n_groups", default=1)
        convolution = (inner + extra) * kernel
        return Mixer(hidden * (3 * inner + extra + heads) + convolution, (), inner * state + convolution)
    names = [name for name in ("mamba_dt_rank", "time_step_rank") if config.get(name) != "auto"]
    rank = config.size(*names, default=math.ceil(hidden / 16))
    return Mixer(inner * (3 * hidden + 2 * rank + 3 * state + kernel), (), inner * (state + kernel))


def _lightning_attention(config: Config) -> Mixer:
    size = config.size("head_dim", default=config.hidden // _heads(config))
    return Mixer(5 * config.hidden * _heads(config) * size, (), _heads(config) * size * size)


# Each kind of recurrent layer is recognised by the keys that only its config has.
_RECURRENT: dict[tuple[str, ...], Callable[[Config], Mixer]] = {
    ("linear_num_value_heads",): _delta_net,
    ("linear_num_heads", "linear_attn_config"): _kimi_delta_attention,
    ("mamba_d_state", "ssm_state_size", "state_size"): _mamba,
    ("linear_attn_alpha_factor", "attn_type_list"): _lightning_attention,
}
_ATTENTION = ("full", "sliding", "chunked", "indexed", "compressed_sparse", "heavily_compressed")


def mixer(config: Config, kind: str) -> Mixer:
    if kind in ("mlp", "moe"):
        return Mixer(0)
    if kind.removesuffix("_attention") in _ATTENTION:
        return _attention(config, kind)
    if kind == "conv":
        convolution = config.hidden * config.size("conv_L_cache", default=3)
        return Mixer(4 * config.hidden**2 + convolution, (), convolution)
    recurrent = next((measure for names, measure in _RECURRENT.items() if config.get(*names)), None)
    if recurrent and kind == "linear_attention":
        return recurrent(config)
    if recurrent and kind == "hybrid":
        state, attention = recurrent(config), _attention(config, kind)
        return Mixer(state.weights + attention.weights, attention.reads, state.state_values)
    raise SimlabError(
        f"{config.where} has layers of the type '{kind}', whose size simlab cannot work out for this family. "
        "Measure the model with `simlab profile --target`, or read a benchmark with --from-bench."
    )


# These families have two matrices, where most have a third for a gate.
_UNGATED = (
    "apertus arcee biogpt bloom codegen falcon gpt2 gpt_bigcode gpt_neox gptj jais2 mpt nanochat nemotron "
    "nemotron_h opt persimmon phi starcoder2"
)


def expert_count(config: Config) -> int:
    experts = config.size("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", default=0)
    return 0 if experts == 1 or config.get("enable_moe_block") is False else experts


def active_share(config: Config) -> float:
    """Return the share of a layer's routed experts that one token uses."""
    names = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_k", "moe_topk")
    return min(config.size(*names) / experts, 1) if (experts := expert_count(config)) else 0


def _has_experts(config: Config) -> bool:
    index = config.layer
    if stated := config.for_this_layer("mlp_layer_types"):
        return stated != "dense"
    if (places := config.counts("moe_layers")) is not None:
        return index in places
    if isinstance(config.get("moe_layer_freq"), list):
        return bool(config.for_this_layer("moe_layer_freq"))
    if period := config.size("expert_layer_period", default=0):
        return index % period == config.size("expert_layer_offset", default=0)
    first = config.size("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0)
    last = math.inf if config.get("moe_layer_end_index") in (None, -1) else config.size("moe_layer_end_index")
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", default=1)
    return first <= index <= last and (index + 1) % step == 0 and index not in (config.counts("mlp_only_layers") or ())


def _dense_width(config: Config) -> int:
    names = ("intermediate_size_mlp", "dense_intermediate_size", "block_ff_dim", "intermediate_size")
    width = config.size(*names, "n_inner", "ffn_dim", "ffn_hidden_size", default=4 * config.hidden)
    if config.get("block_auto_adjust_ff_dim"):  # LFM2 states the width that two matrices would have.
        factor = number(config.get("block_ffn_dim_multiplier", default=1), "block_ffn_dim_multiplier", config.where)
        multiple = config.size("block_multiple_of", default=1)
        width = math.ceil(int(2 * width // 3 * factor) / multiple) * multiple
    return width * (2 if config.get("use_double_wide_mlp") and _shares_keys(config) else 1)


def feed_forward(config: Config, kind: str) -> tuple[int, int]:
    """Return the weights of a layer's feed-forward network that every token uses, and those of its routed experts."""
    hidden, matrices = config.hidden, 2 if config.family in _UNGATED.split() else 3
    # In Nemotron-H a layer is a mixer or a network, never both. A pure Mamba has no network.
    if config.family in ("mamba", "mamba2", "falcon_mamba", "nemotron_h") and kind not in ("mlp", "moe"):
        return 0, 0
    experts = expert_count(config)
    if not experts or kind == "mlp" or not _has_experts(config):
        granite = config.size("shared_intermediate_size", default=0) if config.family == "granitemoehybrid" else 0
        return matrices * hidden * (granite or _dense_width(config)), 0
    width = config.size("moe_intermediate_size", "expert_intermediate_size", "intermediate_size", default=4 * hidden)
    count = config.size("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=0)
    shared = config.size(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        default=width * (1 if config.family == "llama4" else count),
    )
    if config.get("enable_moe_block"):  # Gemma 4 keeps its dense network beside the experts.
        shared = _dense_width(config)
    # Experts may work on a narrower projection of the state.
    latent = config.size("moe_latent_size", "routed_expert_hidden_size", default=0)
    router, routed = hidden * experts, matrices * (latent or hidden) * width * experts
    return hidden * (matrices * shared + 2 * latent) + router, routed
