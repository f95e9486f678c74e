"""Reads the requests of a recording: prompts for the target to complete, or outputs that were already made."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from simlab.core.errors import SimlabError
from simlab.core.notes import notify
from simlab.core.prompts import Prompts
from simlab.core.tokens import PromptEncoder
from simlab.recording import saved
from simlab.recording.drafters import kind_of
from simlab.recording.models.model import Model
from simlab.recording.models.sampling import Sampling
from simlab.recording.plan import Item, origin_of
from simlab.recording.workload import Workload
from simlab.traces import TraceLike

TARGET_KEYS = ("target_vocab_size", "target_recurrent")  # A drafter that stands in for the target cannot give these.


@dataclass
class Inputs:
    items: list[Item]
    target: str | None  # This is the target's name.
    vocabulary: Model  # The ids belong to this model's tokenizer. It is the target, or a drafter that stands in.
    eos: list[int]
    max_new_tokens: int
    origin: dict[str, Any] = field(default_factory=dict)  # These header fields tell of the requests and the target.
    encoder: PromptEncoder | None = None  # This encodes the later turns of prompts that are still to be completed.
    draft_sampling: str | None = None  # The drafter of the trace that the outputs came from drafted like this.
    drafter_stands_in: bool = False  # If true, `vocabulary` is a drafter.
    is_greedy: bool = False  # If true, the outputs are known to be greedy. Otherwise only `origin` tells.

    def sampling(self, workload: Workload) -> Sampling:
        """Return the sampling that gave the outputs. A trace says so itself, and then only the seed may differ."""
        asked = Sampling(workload.temperature, workload.top_p, workload.top_k, workload.seed)
        if self.is_greedy and asked.temperature:
            raise SimlabError("The outputs are greedy. Leave out --temperature, or sample new ones from --prompts.")
        if not self.origin.get("temperature"):
            return asked
        keys = ("temperature", "top_p", "top_k", "seed")
        stated = Sampling(**{key: self.origin[key] for key in keys if key in self.origin})
        if asked.temperature and replace(asked, seed=stated.seed) != stated:
            raise SimlabError(
                f"The outputs were sampled at --temperature {stated.temperature:g}, --top-p {stated.top_p:g} and "
                f"--top-k {stated.top_k}. Leave those options out."
            )
        return replace(stated, seed=asked.seed or stated.seed)

    def sampled_by(self, target: Model | None, dtype: str, device: str) -> Model:
        """Return the target, whose probabilities sampled drafts need. One that only a trace names is not downloaded."""
        if target is None and self.target and _is_at_hand(self.target):
            # A drafter that stands in may have been loaded from the target's files, and then changed.
            return Model(self.target, dtype, device) if self.drafter_stands_in else self.vocabulary
        if target is None:
            raise SimlabError(
                "The outputs were sampled, and sampled drafts need the target's probabilities along them. Give "
                "--target, which then reads each output once, or give --draft-sampling greedy, which is accepted "
                "less often."
            )
        return target


def _is_at_hand(name: str) -> bool:
    files = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
    with contextlib.suppress(ValueError, OSError):  # The name may be neither a folder's nor a Hub's.
        return Path(name).is_dir() or any(isinstance(try_to_load_from_cache(name, file), str) for file in files)
    return False


def _target_fields(target: Model) -> dict[str, Any]:
    return dict(zip(TARGET_KEYS, (target.vocab_size, target.is_recurrent)))


def _to_complete(target: Model, prompts: Prompts, workload: Workload) -> Inputs:
    parsed = workload.read(prompts)
    if target.is_masked or target.is_fast_dllm or target.config.is_encoder_decoder:
        raise SimlabError(f"'{target.name}' is no causal language model, so it cannot be the target.")
    encoder = workload.encoder(target)
    items = [Item.of(prompt, encoder) for prompt in parsed]
    origin = origin_of(prompts) | encoder.header_fields() | _target_fields(target)
    return Inputs(items, target.name, target, target.eos, workload.budget, origin, encoder)


def can_replace_target(drafter: Model | None) -> bool:
    """Say whether completions can be recorded with this drafter alone, without any part of the target."""
    kind = drafter and drafter.has_tokenizer and kind_of(drafter)
    return bool(kind and kind.has_target_tokenizer and not kind.needs_target)


def _vocabulary_owner(target: Model | None, drafter: Model | None) -> Model:
    """Return the target if its tokenizer can be loaded, or else the drafter, which must share that tokenizer."""
    fallback = drafter if can_replace_target(drafter) else None
    if target is not None:
        try:
            target.tokenizer  # noqa: B018
            return target
        except SimlabError:
            if fallback is None:
                raise
            message = f"The tokenizer of '{target.name}' cannot be loaded, so the drafter's is used, unchecked."
            notify("tokenizer-unchecked", message, target.name)
    if fallback is None:
        if drafter and kind_of(drafter).needs_target:
            raise SimlabError(f"Give --target too: '{drafter.name}' drafts from the target's states.")
        raise SimlabError("Give --target too: its tokenizer is needed, though its weights are not loaded.")
    return fallback


def _completed(source: TraceLike, target: Model | None, drafters: list[Model], workload: Workload) -> Inputs:
    """Return requests whose outputs already exist, from a trace or from a file of completions."""
    trace = saved.as_trace(source)
    # If any drafter cannot stand in for the target, none does.
    drafter = min(drafters, key=can_replace_target, default=None)
    name = target.name if target else trace.header.target if trace else None
    if trace and target is None and name and not can_replace_target(drafter):
        target = Model(name, drafter.dtype, drafter.device) if drafter else Model(name)
    vocabulary = _vocabulary_owner(target, drafter)
    items, eos, budget, origin = saved.outputs(trace or source, vocabulary, vocabulary.eos, workload)
    if vocabulary is target:
        origin |= _target_fields(vocabulary)
    elif trace:
        origin |= {key: value for key, value in trace.header.fields().items() if key in TARGET_KEYS}
    given = Inputs(items, name, vocabulary, eos, budget, origin, drafter_stands_in=vocabulary is not target)
    if trace and trace.header.kind in ("autoregressive", "head"):
        given.draft_sampling = trace.header.draft_sampling
    if trace and trace.header.get("versions") and not trace.header.get("completions"):  # simlab made these outputs.
        given.is_greedy = not trace.header.temperature
    return given


def inputs_of(
    prompts: Prompts | None,
    completions: TraceLike | None,
    target: Model | None,
    drafters: list[Model],
    workload: Workload,
) -> Inputs:
    if completions is not None and prompts is None:
        return _completed(completions, target, drafters, workload)
    if target is not None and prompts is not None and completions is None:
        return _to_complete(target, prompts, workload)
    raise SimlabError("Give --target and --prompts, or else --completions, which holds its own prompts.")
