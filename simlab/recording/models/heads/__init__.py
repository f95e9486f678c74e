"""Heads, which are drafters that read their target's hidden states. A family is one file and one entry in FAMILIES."""

import re

from accelerate import init_empty_weights

from simlab.core.errors import SimlabError
from simlab.hardware.shapes.head import TARGET_MTP
from simlab.recording.models.heads.base import Checkpoint, Head
from simlab.recording.models.heads.dflash import DFlash
from simlab.recording.models.heads.dflash2 import DFlash2
from simlab.recording.models.heads.dspark import DSpark
from simlab.recording.models.heads.eagle3 import Eagle3
from simlab.recording.models.heads.gemma4 import Gemma4Assistant
from simlab.recording.models.heads.mtp import DeepSeekMtp, QwenMtp
from simlab.recording.models.model import Model

FAMILIES: list[type[Head]] = [Eagle3, QwenMtp, DeepSeekMtp, Gemma4Assistant, DFlash, DFlash2, DSpark]

_HEAD_NAMES = re.compile(r"eagle|dflash|dspark|dspine|xpress|medusa|speculator|assistant|mtp", re.IGNORECASE)
_HEAD_KEYS = {"speculators_model_type", "draft_vocab_size", "eagle_config", "dflash_config", "medusa_num_heads"}
_KNOWN_AS = {
    "peagle": "P-EAGLE",
    "PEagleDraftModel": "P-EAGLE",
    "eagle": "EAGLE-1 or EAGLE-2",
    "EagleLlamaForCausalLM": "EAGLE-1 or EAGLE-2",
}


def _other_head(checkpoint: Checkpoint) -> str | None:
    """Return the kind of head that an unrecognised checkpoint holds, or None if it holds no head."""
    config, variant = checkpoint.config, checkpoint.variant
    if "medusa_num_heads" in config:
        return "Medusa"
    if _HEAD_NAMES.search(variant) or _HEAD_KEYS & config.keys():
        return _KNOWN_AS.get(variant, variant or "unnamed")
    # The first EAGLE heads have the config of a plain model with one layer.
    if config.get("num_hidden_layers") == 1 and checkpoint.weights("fc.weight".__eq__):
        return _KNOWN_AS["eagle"]
    return None


def _family(checkpoint: Checkpoint) -> type[Head] | None:
    candidates = (family for family in FAMILIES if family.in_target == checkpoint.in_target)
    return next((family for family in candidates if family.recognises(checkpoint)), None)


def is_head(drafter: Model) -> bool:
    """Say whether `drafter` names a head, even one that simlab does not run, rather than a standalone model."""
    checkpoint = None if drafter.source == TARGET_MTP else Checkpoint(drafter, drafter)
    return checkpoint is None or bool(_family(checkpoint) or _other_head(checkpoint))


def open_head(drafter: Model, target: Model) -> Head:
    """Return the head that `drafter` names, checked against `target` but not yet loaded."""
    checkpoint = Checkpoint(drafter, target)
    if family := _family(checkpoint):
        try:
            with init_empty_weights(include_buffers=False):
                head = family(checkpoint, target)
            head.check_checkpoint()
            return head
        except SimlabError:
            raise
        except Exception as error:  # transformers' configs and layers raise many types of exception.
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
            raise SimlabError(f"Cannot build a head from the config of '{checkpoint.name}'. ({cause})") from None
    if checkpoint.in_target:
        kind = checkpoint.config.get("model_type")
        raise SimlabError(f"'{target.name}' ({kind}) has no MTP layers that simlab knows. See docs/recording.md.")
    raise SimlabError(
        f"'{checkpoint.name}' is a head of a kind that simlab does not run: "
        f"{_other_head(checkpoint) or checkpoint.variant}. docs/recording.md lists those that it does."
    )
