"""Estimate a profile from the names of a target, a drafter and a device, with no weights at hand."""

import re
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike, reading, unwatched
from simlab.core.notes import notify
from simlab.drafters.methods import DRAFT_MODEL, METHODS, Method, known_method, named_method
from simlab.engines.llamacpp.config import config_of
from simlab.engines.llamacpp.gguf import Gguf, is_gguf
from simlab.hardware import catalogue
from simlab.hardware.memory import memory_of
from simlab.hardware.profile import Profile
from simlab.hardware.roofline import roofline_profile
from simlab.hardware.shapes.bits import stored_bits
from simlab.hardware.shapes.config import Config, read_config
from simlab.hardware.shapes.head import TARGET_MTP, has_mtp, head_method, usual_head
from simlab.hardware.spreads import spread_of
from simlab.traces import Header

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_QUANTISED = re.compile(
    r"[-._](?:(?:ud-)?i?q(?P<blocks>[1-8])_(?P<mixed>k_(?:m|l|xl))?\w*|(?P<plain>b?f16|f32)"
    r"|(?:gptq-)?(?:int|(?:nv|mx)?fp|w)(?P<whole>[48])(?:a\d+|-dynamic)?|(?P<mlx>[2-8])bit|awq)$"
)
_VOCABULARY_PADDING = 1024  # Models that share a tokenizer pad its size by up to this many tokens.


class NamedModel(NamedTuple):
    name: str
    config: Config
    bits: float | None = None  # This is set where a file or the name says more than the config does.
    listed: str | None = None  # This is the catalogue's name for the model.


class NamedDrafter(NamedTuple):
    method: Method
    name: str | None = None  # This is the checkpoint, where one is named.
    model: NamedModel | None = None  # Without it, a head is the target's own or a usual one.


def _by_name(name: str) -> tuple[str | None, float | None]:
    """Return the catalogue's name for a model or a quantised copy of it, and the bits that the name's ending states."""
    if listed := catalogue.model_name(name):
        return listed, None
    stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", PureWindowsPath(name).name.lower())  # Either slash ends a folder.
    if not (ending := _QUANTISED.search(stem)):
        return catalogue.model_name(stem) if is_gguf(name) else None, None
    if ending["blocks"]:  # A block's scale adds half a bit, and a mixed type keeps some tensors at more bits.
        bits = int(ending["blocks"]) + (0.85 if ending["mixed"] else 0.5)
    elif ending["mlx"]:
        bits = int(ending["mlx"]) + 0.5
    else:
        bits = 16 if ending["plain"] else 8 if ending["whole"] == "8" else 4.25
    return catalogue.model_name(stem[: ending.start()]), bits


def _from_hub(name: str) -> str:
    """Return the path of a Hub model's config.json, which is all that is fetched."""
    close = catalogue.nearest(name, catalogue.models())
    refusal = f"'{name}' is no file, no folder and no model that simlab lists"
    offer = f" The nearest listed are {', '.join(close)}." if close else ""
    if not _HUB_NAME.fullmatch(name) or name.lower().endswith((".json", ".gguf")):
        raise SimlabError(f"{refusal}.{offer}")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "config.json")
        return cached if isinstance(cached, str) else hf_hub_download(name, "config.json")
    except Exception as error:  # The hub's client raises many kinds.
        cause = type(error).__name__
        raise SimlabError(f"{refusal}, and the Hugging Face Hub gives no config.json ({cause}).{offer}") from None


def _exists(name: str) -> bool:
    with unwatched(), reading(name):
        return Path(name).exists()


def find_model(model: PathLike) -> NamedModel:
    """Return the model in a GGUF file, a folder or a config.json, or else the listed or the Hub's one of this name."""
    name = str(model)
    listed, bits = _by_name(name)
    fields = listed and catalogue.model_config(listed)
    if is_gguf(name) and _exists(name):
        file = Gguf.read(name)
        fields, bits = config_of(file) or fields, file.bits or bits
        if not fields:
            raise SimlabError(
                f"simlab cannot size the architecture '{file.architecture}' from {name}. Give the model's Hugging "
                f"Face name or its config.json, with --bits{f' {bits:.2f}' if bits else ''}."
            )
    elif _exists(name):
        folder = Path(name) if Path(name).is_dir() else Path(name).parent
        fields, listed = None, _by_name(folder.name)[0]
    elif listed and "/" not in name and not bits and not is_gguf(name):
        name = listed  # An engine needs the whole name.
    if fields:
        config = read_config(fields)
    else:
        config, bits = read_config(name if _exists(name) else _from_hub(name)), None
    # Engines run a checkpoint of 32 bits at 16.
    kept = {key: value for key, value in config.fields.items() if key not in ("dtype", "torch_dtype")}
    return NamedModel(name, replace(config, fields=kept, where=name), bits, listed)


def _check_tokenizers(target: NamedModel, drafter: NamedModel) -> None:
    labels = [model.config.get("tokenizer") for model in (target, drafter)]
    gap = abs(target.config.size("vocab_size") - drafter.config.size("vocab_size"))
    if labels[0] != labels[1] if all(labels) else gap > _VOCABULARY_PADDING:
        raise SimlabError(
            f"{drafter.name} cannot draft for {target.name}, as their tokenizers differ. Leave out --drafter to see "
            "the drafters that can."
        )


def find_drafter(drafter: PathLike, target: NamedModel) -> NamedDrafter:
    """Return the drafter that a method's name, a published head's name, or a model as in `find_model` stands for."""
    name = str(drafter)
    if not _exists(name):
        if method := named_method(name):
            return NamedDrafter(method)
        for curve in catalogue.curves():
            if curve.drafter.lower() == name.lower() and curve.method != DRAFT_MODEL.name:
                if target.listed and curve.target != target.listed:
                    raise SimlabError(f"{name} is a head for {curve.target}, and cannot draft for {target.name}.")
                return NamedDrafter(METHODS.named(curve.method), curve.drafter)
    elif is_gguf(name) and (kind := Gguf.read(name).head_method):
        return NamedDrafter(METHODS[kind], name)
    model = find_model(name)
    method = known_method(head_method(model.config)) or DRAFT_MODEL
    if method is DRAFT_MODEL:
        _check_tokenizers(target, model)
    return NamedDrafter(method, model.name, model)


def _draft_config(target: NamedModel, drafter: NamedDrafter) -> Any:
    if drafter.model or not drafter.method.cost.passes:
        return drafter.model and drafter.model.config
    if drafter.method.name == TARGET_MTP and has_mtp(target.config) and not drafter.name:
        return TARGET_MTP
    if not drafter.method.cost.reads_accepted:
        raise SimlabError(f"No size is usual for a {drafter.method.name} drafter. Name the model as --drafter.")
    return usual_head(drafter.method, target.config)


def profile_from_names(
    target: NamedModel,
    drafter: NamedDrafter | None,
    device: str | None,
    engine: str | None = None,
    bits: float | None = None,
    draft_bits: float | None = None,
    **options: Any,
) -> Profile:
    """Return the roofline's profile of a pair. `options` are those of `roofline_profile`.

    A drafter whose bits nothing states is quantised as `bits` says, except for a head that a server loads on its own.
    """
    config = drafter and _draft_config(target, drafter)
    if drafter and config and config != TARGET_MTP and draft_bits is None:
        own = read_config(config)
        is_local = spread_of(engine).local or is_gguf(target.name)
        follows = is_local or (bits is not None and drafter.method is DRAFT_MODEL)
        if drafter.model and drafter.model.bits:
            draft_bits = drafter.model.bits
        elif not follows or stored_bits(own)[0] < 16:
            draft_bits = stored_bits(own)[0]
    bits = target.bits if bits is None else bits
    profile = roofline_profile(target.config, config, device, bits=bits, draft_bits=draft_bits, **options)
    names = {"drafter": drafter.name or "", "method": drafter.method.name} if drafter and config else {}
    return profile.model_copy(update={"target": target.name} | names)


def _recorded_drafter(header: Header, target: NamedModel) -> NamedDrafter | None:
    """Return a trace's own drafter, if it has a model. A head whose config is not at hand is taken as a usual one."""
    method = known_method(header.method) or (METHODS["diffusion"] if header.kind == "block" else DRAFT_MODEL)
    if header.free_drafter or header.kind == "tokens" or not method.cost.passes:
        return None
    name = header.drafter or ""
    if method.cost.reads_accepted and (named_method(name) or is_gguf(name) or not (name and _exists(name))):
        return NamedDrafter(method, None if named_method(name) else header.drafter)
    try:
        model = find_model(name) if name else None
    except SimlabError as error:
        notify("drafter-unknown", f"The trace's drafter cannot be sized: {error}", name)
        return None
    return model and NamedDrafter(known_method(head_method(model.config)) or method, name, model)


def recorded_models_on(hardware: str, device: str, count: int, header: Header) -> Profile:
    """Return the estimated profile of a trace's own models on `count` devices, which the user called `hardware`."""
    try:
        if not header.target:
            raise SimlabError("Its header names no target.")
        target = find_model(header.target)
    except SimlabError as error:
        raise SimlabError(
            f"--hardware {hardware} needs the sizes of the trace's models. {error} Make a profile with `simlab profile "
            "--target-config CONFIG --draft-config CONFIG --device NAME`."
        ) from None
    profile = profile_from_names(target, _recorded_drafter(header, target), device, tensor_parallel=count)
    if (memory := memory_of(profile, target.config, None, catalogue.device(device))).fits is False:
        text = (
            f"The trace's models take {memory.needed_gb:.0f} GB, and {hardware} has {memory.usable_gb:.0f} to use. "
            f"Several are written as {2 * count}x{device}."
        )
        notify("does-not-fit", text, hardware, "void")
    return profile.model_copy(update={"name": hardware, "target": header.target, "drafter": header.drafter or ""})
