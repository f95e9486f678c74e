"""Work out how many bits a model's weights have, from the quantiser's table in its config.json."""

import contextlib
import fnmatch
import functools
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_IGNORE_PATTERNS
from simlab.core.notes import notify
from simlab.core.records import number
from simlab.hardware.shapes.config import Config
from simlab.hardware.shapes.layers import Mixer, expert_count

_SCALE_BITS = 0.25  # A group's scale and zero point add this many bits to each of its weights.
_BIT_KEYS = ("bits", "bits_per_weight", "nbits", "num_bits", "w_bit", "wbits", "weight_bits")
_FORMAT_KEYS = (
    "quant_method",
    "quant_algo",
    "quant_type",
    "weights",
    "weights_dtype",
    "fmt",
    "format",
    "dtype",
    "_type",
)
# Each quantiser has its own key for the modules that it leaves as they are.
_IGNORE_KEYS = (
    "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude", "llm_int8_skip_modules",
)  # fmt: skip
_MOST_REPEATS, _MOST_CHOICES = 3, 24  # A regular expression with more of these could take for ever to match.
_NETWORKS = "mlp feed_forward block_sparse_moe mixer"  # These are the families' names for a feed-forward network.
_NOT_WEIGHTS = re.compile("activation|input|output|kv_cache|scale|zero|expert_dtype")


def _entries(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield a table's entries about weights, at any depth, the outermost first."""
    tables = [table]
    for nested in tables:
        entries = [(str(key), value) for key, value in nested.items() if not _NOT_WEIGHTS.search(str(key))]
        tables += [value for _, value in entries if isinstance(value, dict)]
        yield from ((key, value) for key, value in entries if value and not isinstance(value, dict))


def _quantised_bits(table: dict[str, Any], where: str) -> float:
    entries = list(_entries(table))
    for key, value in entries:
        if key in _BIT_KEYS:
            bits = number(value, key, where)
            return bits + _SCALE_BITS * bits.is_integer()  # A fraction is an average that includes the scales.
    flags = [key for key, _ in entries if key in ("load_in_4bit", "load_in_8bit")]
    formats = " ".join([*flags, *(str(value) for key, value in entries if key in _FORMAT_KEYS)]).lower()
    if named := re.search(r"(?:fp|int|nf|float|w|load_in_)([2-8])", formats):
        return 8 if named[1] == "8" else int(named[1]) + _SCALE_BITS
    notify(
        "bits-assumed",
        f"{where} does not say how many bits its quantised weights have, so 8 is assumed. Give --bits.",
        where,
    )
    return 8


def _table(config: Config) -> dict[str, Any]:
    return config.table("quantization_config") or config.table("quantization")


def plain_bits(config: Config) -> int:
    return 32 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 16


def stored_bits(config: Config) -> tuple[float, float]:
    """Return the bits of a routed expert's weight, and of any other. Some checkpoints quantise their experts more."""
    if not (table := _table(config)):
        return plain_bits(config), plain_bits(config)
    bits = _quantised_bits(table, config.where)
    return 4 + _SCALE_BITS if "fp4" in (config.get("expert_dtype"), table.get("expert_dtype")) else bits, bits


def _own_name(module: str) -> str:
    """Return a module's name without the models that hold it, which differ between a checkpoint and an engine."""
    return re.sub(r"^(?:(?:model|language_model|backbone|transformer)\.)+|\.weight$", "", module)


def _expression(text: str, where: str) -> re.Pattern[str]:
    is_slow = len(re.findall(r"[*+{]", text)) > _MOST_REPEATS or len(re.findall(r"[|?]", text)) > _MOST_CHOICES
    with contextlib.suppress(re.error, OverflowError, RecursionError), warnings.catch_warnings(action="ignore"):
        if not (is_slow or re.search(r"\)[*+{]", text)):
            return re.compile(text)
    raise SimlabError(f"{where}: simlab cannot follow the quantiser's pattern {text!r:.60}. Give --bits.")


class Ignored:
    """The modules that a quantiser has left at their full precision.

    An entry of its list is a name or a part of one, a pattern as for files, or a regular expression after "re:". The
    families name their matrices differently, so each matrix is looked for under all its usual names.
    """

    def __init__(self, config: Config) -> None:
        table = Config(_table(config), config.where)
        entries = {str(entry) for key in _IGNORE_KEYS for entry in table.listed(key) or ()}
        expressions = {entry for entry in entries if entry.startswith("re:")}
        self._names = {_own_name(entry) for entry in entries - expressions}
        globs = [name for name in self._names if "*" in name]
        if len(globs) + len(expressions) > MAX_IGNORE_PATTERNS:
            raise SimlabError(f"{config.where}: its quantiser has over {MAX_IGNORE_PATTERNS:,} patterns. Give --bits.")
        self._glob = re.compile("|".join(fnmatch.translate(f"{glob}.*") for glob in globs) or "(?!)")
        self._expressions = [_expression(entry[3:], config.where) for entry in sorted(expressions)]
        self._names_layers = any(re.search(r"\d|\\d", entry) for entry in entries)  # Otherwise all layers are alike.
        self._lists = functools.cache(self._is_listed)

    def __bool__(self) -> bool:
        return bool(self._names or self._expressions)

    def _is_listed(self, name: str) -> bool:
        parts = name.split(".")
        stretches = (".".join(parts[start:end]) for start, end in itertools.combinations(range(len(parts) + 1), 2))
        in_full = (name, f"model.{name}", f"model.language_model.{name}", f"language_model.model.{name}")
        return (
            not self._names.isdisjoint(stretches)
            or any(self._glob.match(f"{form}.") for form in in_full[:2])
            or any(expression.match(form) for expression in self._expressions for form in in_full)
        )

    def _share(self, layer: int, holders: str, matrices: dict[str, float]) -> float:
        """Return the listed share of one part's weights. `matrices` has the names and the size of each in it."""
        layer, listed = layer * self._names_layers, 0.0
        for names, size in matrices.items():
            modules = (f"layers.{layer}.{holder}.{name}" for holder in holders.split() for name in names.split())
            listed += size * any(map(self._lists, modules))
        return listed / sum(matrices.values())

    @property
    def has_output_layer(self) -> bool:
        return self._lists("lm_head")

    def of_layer(self, config: Config, mixer: Mixer, shared: int, routed: int) -> tuple[float, float]:
        """Return how many of a layer's weights are listed: of those that every token uses, and of its experts'."""
        layer, heads = config.layer, config.size("num_attention_heads", default=1)
        if mixer.reads:
            keys = 0.1 if config.get("kv_lora_rank") else config.size("num_key_value_heads", default=heads) / heads
            sizes = {"q_proj q_b_proj qkv_proj": 1, "k_proj v_proj kv_b_proj qkv_proj": 2 * keys, "o_proj": 1}
            mixing = self._share(layer, "self_attn mixer", sizes)
        else:
            sizes = {"in_proj in_proj_qkv in_proj_qkvz q_proj": 3, "out_proj o_proj": 1}
            mixing = self._share(layer, "linear_attn mamba mixer", sizes)
        network: dict[str, float] = {"gate_proj gate_up_proj w1": 1, "up_proj gate_up_proj w3": 1, "down_proj w2": 1}
        if not routed:
            return mixing * mixer.weights + shared * self._share(layer, _NETWORKS, network), 0
        router = config.hidden * expert_count(config)
        always, experts = (
            self._share(layer, " ".join(f"{holder}.{name}" for holder in _NETWORKS.split() for name in names), network)
            for names in (("shared_expert", "shared_experts"), ("experts.0",))
        )
        routing = router * self._share(layer, _NETWORKS, {"gate router": 1})
        return mixing * mixer.weights + routing + always * (shared - router), experts * routed
