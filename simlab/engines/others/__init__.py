"""The engines whose logs are read and whose settings are written, but whose rounds are not replayed."""

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import ClassVar

from simlab.engines.base import Drafting, Engine
from simlab.engines.others import benchmarks, logs
from simlab.hardware.profile import Profile
from simlab.policies import Setting


def _yaml(where: str, section: str, keys: dict[str, object]) -> str:
    lines = (f"  {key}: {json.dumps(value)}" for key, value in keys.items() if value is not None)
    return "\n".join([f"# In {where}:", f"{section}:", *lines])


class Ollama(Engine):
    name = "ollama"
    off = "put PARAMETER draft_num_predict 0 in the Modelfile"
    method_names: ClassVar[Mapping[str, str]] = dict.fromkeys(("draft_model", "mtp", "dflash"), "draft_num_predict")
    cost_curve = "convex"
    replayed = False
    log_readers = (logs.read_ollama,)

    def settings(self, policy: Setting, drafting: Drafting) -> str:
        where = "# In the Modelfile of a GGUF model. The MLX runner ignores it, and chooses its own length."
        return f"{where}\nPARAMETER draft_num_predict {policy.values['k']}"


class LmStudio(Engine):
    name = "lmstudio"
    off = "load the model with --no-speculative-draft-mtp and no draft model"
    method_names: ClassVar[Mapping[str, str]] = {"draft_model": "simple", "mtp": "mtp"}
    has_p_min = True
    cost_curve = "convex"
    replayed = False
    log_readers = (logs.read_lmstudio,)

    def settings_at(self, k: int, drafting: Drafting, p_min: float | None = 0) -> str:
        self.check(drafting)
        words = ["lms", "load", "MODEL", f"--speculative-draft-{self.name_of(drafting.rule)}"]
        if drafting.rule.has_model:
            words += ["--speculative-draft-model", str(drafting.model_to_load)]
        cutoff = [] if p_min is None else ["--speculative-draft-min-continue-probability", f"{p_min:g}"]
        return self.command_line([*words, "--speculative-draft-max-tokens", k, *cutoff], drafting)


class TabbyApi(Engine):
    name = "tabbyapi"
    off = "set draft_mode: disabled under draft_model in config.yml"
    method_names: ClassVar[Mapping[str, str]] = {
        "draft_model": "model",
        "dflash": "model",
        "mtp": "mtp",
        "ngram": "ngram",
    }
    replayed = False
    log_readers = (logs.read_tabbyapi,)

    def settings(self, policy: Setting, drafting: Drafting) -> str:
        keys = {"draft_mode": self.name_of(drafting.rule), "draft_model_name": drafting.model_to_load}
        return _yaml(
            "config.yml", "draft_model", {**keys, "draft_num_tokens": policy.values["k"], "dynamic_draft": False}
        )


class TensorRtLlm(Engine):
    name = "trtllm"
    off = "leave speculative_config out of the YAML file"
    method_names: ClassVar[Mapping[str, str]] = {
        "draft_model": "DraftTarget", "ngram": "NGram", "eagle3": "Eagle3", "mtp": "MTP", "dflash": "DFlash",
        "dspark": "DSpark",
    }  # fmt: skip
    cost_curve = "concave"
    replayed = False
    log_readers = (benchmarks.read_trtllm,)

    def settings(self, policy: Setting, drafting: Drafting) -> str:
        keys = {"decoding_type": self.name_of(drafting.rule), "max_draft_len": policy.values["k"]}
        keys["speculative_model"] = drafting.model_to_load
        return _yaml("the YAML file that --extra_llm_api_options names", "speculative_config", keys)

    def caveats(self, drafting: Drafting, profile: Profile | None) -> list[str]:
        other_names = {
            "mtp": "Up to version 1.2, MTP's length is num_nextn_predict_layers, and max_draft_len is ignored.",
            "eagle3": "Older versions call the type Eagle, and the model speculative_model_dir.",
            "draft_model": "Some versions call the type Draft_Target, and older ones the model speculative_model_dir.",
        }
        return super().caveats(drafting, profile) + [
            text for one, text in other_names.items() if one == drafting.method
        ]


# The registry loads each from here by its name, as `others:BY_NAME.ollama`.
BY_NAME = SimpleNamespace(**{engine.name: engine() for engine in (Ollama, LmStudio, TabbyApi, TensorRtLlm)})
