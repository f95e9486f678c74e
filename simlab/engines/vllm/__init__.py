"""The vLLM engine."""

import json
from dataclasses import replace
from typing import Any

from simlab.core.errors import SimlabError
from simlab.drafters.base import Drafter
from simlab.drafters.lookup import Lookup
from simlab.drafters.table import NO_BUDGET, RoundRule
from simlab.engines.base import Drafting, Engine, length_ranges
from simlab.engines.pairs import LAYER_IDS, Layers
from simlab.engines.vllm import logs, server
from simlab.hardware.profile import Profile
from simlab.policies import Setting


def _check_layers(layers: Layers) -> None:
    """Refuse an EAGLE-3 head that vLLM would feed other layers than were recorded. No flag reaches a head's config."""
    layers.check_order("vllm")
    outputs = [index + 1 for index in layers.target_layer_ids or ()]
    runs = layers.config_ids or outputs or layers.eagle_config.get("layer_ids") or layers.usual
    if runs != layers.read:
        raise SimlabError(
            f"vllm would give this head the layers {runs}, but it was recorded on {layers.read}. Add "
            f'"{LAYER_IDS}": {layers.read} at the top level of its config.json, and record again.'
        )


class Vllm(Engine):
    name = "vllm"
    off = "leave out the speculative config"
    cost_curve = "concave"
    samples_drafts = True
    batch_limit = ("--max-num-seqs", 256)  # The largest GPUs have a higher default.
    dtype_flag = "--dtype"
    rounds = RoundRule(first_start=1, budget_slack=NO_BUDGET, past_eos=True, verification="ragged")
    log_readers = (logs.read_bench, logs.read_offline, logs.read_metrics, server.read_server, logs.read_responses)

    def check(self, drafting: Drafting) -> None:
        super().check(drafting)
        pair = drafting.pair
        if pair.head_layout == "Qwen3Eagle3Model":
            raise SimlabError(
                "vllm does not load EAGLE-3 in DeepSpec's layout. Convert the head to speculators' layout, and record "
                "that copy."
            )
        if pair.head_switches:
            raise SimlabError(f"vllm ignores {pair.head_switches[0]} in this head's config. Use --engine sglang.")
        if pair.head_layers:
            _check_layers(pair.head_layers)

    def as_run(self, drafter: Drafter) -> Drafter:
        return replace(drafter, match="latest", pad=1) if isinstance(drafter, Lookup) else drafter

    def _config(self, k: int, drafting: Drafting, **more: Any) -> str:
        config: dict[str, Any] = {"method": self.name_of(drafting.rule), **drafting.options(self.name)}
        if drafting.ngram_sizes and config["method"] == "ngram" and not drafting.drafter:
            config |= zip(("prompt_lookup_min", "prompt_lookup_max"), drafting.ngram_sizes)
        if model := drafting.model_to_load:
            config["model"] = model
        if drafting.drafter and drafting.drafter.traits.sampled:
            config["draft_sample_method"] = "probabilistic"
        config |= {"num_speculative_tokens": k} | more
        return self.command_line(["--speculative-config", json.dumps(config)], drafting)

    def settings(self, policy: Setting, drafting: Drafting) -> str:
        return self._config(policy.values["k"], drafting)

    def settings_by_batch_size(self, best: dict[int, Setting], drafting: Drafting) -> tuple[str, str] | None:
        ranges = length_ranges(best)
        if len(ranges) < 2:
            return None
        return self._config(max(k for *_, k in ranges), drafting, num_speculative_tokens_per_batch_size=ranges), (
            "The speedups are for servers with one fixed length. They do not hold for the schedule by batch size: at "
            "k=0 the drafter still keeps its cache up, which is slower than plain decoding. Measure it first."
        )

    def caveats(self, drafting: Drafting, profile: Profile | None) -> list[str]:
        notes = super().caveats(drafting, profile)
        if isinstance(drafting.drafter, Lookup):
            notes.append("Before vLLM 0.34, n-grams drafted as `simlab sweep` does under match=earliest,pad=0.")
        if self.name_of(drafting.rule) == "ngram" and not (drafting.options(self.name) or drafting.ngram_sizes):
            notes.append(
                "The log does not give its n-gram sizes. Add your own prompt_lookup_min and prompt_lookup_max."
            )
        if drafting.drafter and drafting.drafter.traits.sampled:
            notes.append(
                "The settings ask vLLM to sample its drafts, as this trace did. By default it drafts greedily, and "
                "accepts less. To predict that, record with --draft-sampling greedy."
            )
        return notes


ENGINE = Vllm()
