"""Work out what a model's pass reads and computes, from the model's config.json.

- Weights: They are counted layer by layer, without the input embeddings or a vision tower. For each family in
  `simlab.hardware.shapes.CHECKED_FAMILIES`, tests hold the dense and the expert weights within 1.5% of the model that
  transformers builds from its default config. Another family gets a warning that states the count, and a type of layer
  that simlab cannot size is refused.
- Bits of a weight: They are `--bits`, or else what the config's quantiser states. A quantiser's whole number gains 0.25
  for its scales, while a fraction, such as EXL2's 4.65, already includes them. FP8 and int8 count as 8. The experts of
  gpt-oss and DeepSeek-V4 have bits of their own.
- Cached keys and values: They take 16 bits each, for `--context` tokens. A sliding, chunked or sparse layer reads no
  more than its window. Only layers with no such bound add to `verify_context_ms`.
- Recurrent states: They take 32 bits each, and are read and written once in a pass, whatever the context. Each further
  token writes them once more, so that a draft can be taken back.
"""

import math
from dataclasses import dataclass
from typing import Any

from simlab.core.limits import check_range
from simlab.core.notes import notify
from simlab.hardware.shapes.bits import Ignored, plain_bits, stored_bits
from simlab.hardware.shapes.config import ConfigLike, read_config
from simlab.hardware.shapes.layers import CacheRead, active_share, feed_forward, layer_types, mixer

# tests/test_shapes.py compares each of these with the model that transformers builds.
_CHECKED = """
afmoe apertus arcee bailing_hybrid bamba bloom cohere cohere2 cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32
deepseek_v4 ernie4_5 ernie4_5_moe exaone4 exaone_moe falcon falcon_h1 falcon_mamba gemma gemma2 gemma3 gemma3n
gemma4 gemma4_unified glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite
granitemoe granitemoehybrid hy_v3 internlm3 jamba kimi_linear laguna lfm2 lfm2_moe llama llama4 mamba mamba2
mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2 minimax_m3_vl ministral ministral3 mistral mistral4 mixtral
mpt nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt phi phi3 phimoe qwen2 qwen2_5_vl qwen2_moe qwen3
qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen4 qwen4_moe seed_oss smollm3 stablelm starcoder2
"""
CHECKED_FAMILIES = _CHECKED.split()


@dataclass(frozen=True)
class Shape:
    """The sizes that decide how long a model's pass takes."""

    layers: int
    dense_weights: int  # Every pass reads these. Of the embeddings, they include only the output layer.
    expert_weights: int  # These are the weights of all routed experts.
    active_share: float  # One token uses this share of the expert weights.
    cache_values: float  # A pass reads this many values for each token of context, however long the context is.
    bits: float
    windows: tuple[CacheRead, ...] = ()  # These further reads each cover a limited number of tokens.
    state_values: int = 0  # These are the states of recurrent layers.
    dense_bits: float | None = None  # This is the dense weights' mean, where that is not `bits`.
    cache_flops: float = 0.0  # Each token in a pass does this much arithmetic for each token of context.

    @property
    def active_weights(self) -> float:
        return self.dense_weights + self.active_share * self.expert_weights

    def attention_flops(self, context: float) -> float:
        """Return the arithmetic that one token spends on attending to this context."""
        return self.cache_flops * context + sum(read.flops * min(read.tokens, context) for read in self.windows)

    def weight_bytes(self, expert_share: Any) -> Any:
        dense_bits = self.dense_bits or self.bits
        return (self.dense_weights * dense_bits + expert_share * self.expert_weights * self.bits) / 8

    def cache_bytes(self, context: float) -> float:
        """Return what a pass moves besides weights: 16-bit keys and values, and 32-bit states, read and written."""
        values = self.cache_values * context + sum(read.values * min(read.tokens, context) for read in self.windows)
        return 2 * values + 2 * 4 * self.state_values


def read_shape(config: ConfigLike, bits: float | None = None) -> Shape:
    """Return a model's shape. `config` is a config.json, its folder or its contents; `bits` overrides the weights'."""
    model = read_config(config)
    hidden, kinds = model.hidden, layer_types(model)
    mixers = [mixer(model.at_layer(index), kind) for index, kind in enumerate(kinds)]
    networks = [feed_forward(model.at_layer(index), kind) for index, kind in enumerate(kinds)]
    # Gemma has inputs for each layer.
    extras = 3 * len(kinds) * hidden * model.size("hidden_size_per_layer_input", default=0)
    streams = hidden * model.size("hc_count", default=0)  # Qwen 4 mixes several residual streams, twice a layer.
    extras += 4 * len(kinds) * streams * model.size("hc_lowrank", default=0)
    dense = sum(part.weights for part in mixers) + sum(shared for shared, _ in networks) + extras
    expert_bits, dense_bits = stored_bits(model) if bits is None else (bits, bits)
    check_range("--bits", expert_bits, 1, 64)
    output, routed = hidden * model.size("vocab_size"), sum(weights for _, weights in networks)
    if bits is None and (ignored := Ignored(model)):
        layers = [ignored.of_layer(model.at_layer(at), mixers[at], *networks[at]) for at in range(len(kinds))]
        kept, kept_routed = map(sum, zip(*layers))
        dense_bits += (plain_bits(model) - dense_bits) * (kept + output * ignored.has_output_layer) / (dense + output)
        expert_bits += (plain_bits(model) - expert_bits) * kept_routed / (routed or 1)
    reads = [read for part in mixers for read in part.reads]
    shape = Shape(
        len(kinds),
        dense + output,
        routed,
        active_share(model),
        sum(read.values for read in reads if read.tokens == math.inf),
        expert_bits,
        tuple(read for read in reads if read.tokens < math.inf),
        sum(part.state_values for part in mixers),
        None if dense_bits == expert_bits else dense_bits,
        sum(read.flops for read in reads if read.tokens == math.inf),
    )
    if model.family and model.family not in CHECKED_FAMILIES:
        billions = (shape.dense_weights + shape.expert_weights) / 1e9
        notify(
            "family-unchecked",
            f"simlab's count of weights is not checked for the family '{model.family}'. It finds {billions:.3g} "
            "billion beside the input embeddings. Compare that with the model's card before you rely on the estimate.",
            model.family,
        )
    return shape
