"""A checkpoint, given by name or folder, whose weights load on first use."""

import contextlib
import copy
import inspect
import os
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from simlab.core.errors import SimlabError, one_of, public
from simlab.core.files import PathLike, note_checkpoint
from simlab.core.notes import notify
from simlab.recording.models.devices import (
    PassTooLarge,
    free_memory,
    is_out_of_memory,
    pass_conditions,
    pick_device,
    placement,
)
from simlab.recording.models.kernels import downloads_allowed, guarding_downloads, quantisation, without_hub_kernels


def _is_plain_float32(layer: Any) -> bool:
    is_plain = type(layer) is torch.nn.Linear and "forward" not in vars(layer)
    return is_plain and type(layer.weight) is torch.nn.Parameter and layer.weight.dtype == torch.float32


def _onednn_linear(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), layer.weight, layer.bias, "none", [], "")


@contextlib.contextmanager
def batched_layers(module: torch.nn.Module, device: str) -> Iterator[None]:
    """Run linear layers on oneDNN, which beats the default BLAS on the few dozen rows of a batched pass.

    Only the recorder does this. Profiles and live runs time the model as transformers runs it.
    """
    has_onednn = device == "cpu" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    layers: list[Any] = list(filter(_is_plain_float32, module.modules())) if has_onednn else []
    for layer in layers:
        vars(layer)["forward"] = partial(_onednn_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def batched_kernels(model: "Model") -> contextlib.AbstractContextManager[None]:
    return batched_layers(model.module, model.device)


DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def _working_device(layer: Any) -> torch.device:
    """Return the device that a layer computes on. Offloaded weights stay on `meta` until accelerate fetches them."""
    hook = getattr(layer, "_hf_hook", None)
    named = (getattr(part, "execution_device", None) for part in getattr(hook, "hooks", [hook]))
    stated = next((device for device in named if device is not None), None)
    return next(layer.parameters()).device if stated is None else torch.device(stated)


def _size_of(module: torch.nn.Module) -> str:
    """Spell the size of a module's weights, which tells a pruned or quantised copy from its original."""
    size = sum(weights.nbytes for weights in module.parameters())
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / scale:.4g} {unit}"


@public
class Model:
    """A target or a drafter. Pass one in place of a name to keep its weights loaded between calls.

    `name` may also be a transformers model or a head in memory, which keeps its precision and its device. Traces then
    call it `label`, or else by its checkpoint and its size. Its `tokenizer` is by default the one that it was loaded
    with, or else that of its target.
    """

    def __init__(
        self,
        name: PathLike | torch.nn.Module,
        dtype: str = "auto",
        device: str = "auto",
        *,
        label: str | None = None,
        tokenizer: Any = None,
    ) -> None:
        self.source = ""  # The model's files, if it has any, are found under this name.
        self.in_memory: Any = name if isinstance(name, torch.nn.Module) else None
        if self.in_memory is not None:
            weights = self._take_from_memory()
            dtype, device = str(weights.dtype).removeprefix("torch."), str(weights.device)
            origin = Path(self.source).name or type(name).__name__
            self.name = label or f"{origin} ({_size_of(self.in_memory)} in memory)"
        elif isinstance(name, str | os.PathLike):
            self.source, self.name = str(name), label or str(name)
        else:
            raise SimlabError(f"A model is a name, a folder or a torch module, but this is {name!r:.60}.")
        self.dtype, self.device = one_of("dtype", dtype, DTYPES), pick_device(device)
        self.beside_bytes = 0  # On the device `cuda`, the model leaves this much room for its drafter.
        self.home = self.device  # Once the model is loaded, this is the device that has that room.
        self.target: Model | None = None  # A drafter with no files takes this model's tokenizer.
        if tokenizer is not None:
            self.tokenizer = tokenizer

    def _take_from_memory(self) -> torch.Tensor:
        """Note the config as `save_pretrained` would write it, and return some weights that the model computes with."""
        module, config = self.in_memory, getattr(self.in_memory, "config", None)
        weights = next((part for part in module.parameters() if part.is_floating_point() and not part.is_meta), None)
        if not isinstance(config, dict | transformers.PreTrainedConfig) or weights is None:
            raise SimlabError(
                f"This {type(module).__name__} has no `config` or no weights. Give a transformers model, or a head "
                "whose `config` and `state_dict()` are what its checkpoint would hold."
            )
        fields = config if isinstance(config, dict) else config.to_diff_dict()
        self.stored_config = fields | {"architectures": fields.get("architectures") or [type(module).__name__]}
        self.source = str(getattr(config, "_name_or_path", ""))
        if not isinstance(config, dict):
            self.config = config
        return weights

    def _sharing_weights(self) -> Any:
        """Return a twin of the model in memory, so that the user's stays in training mode and is never patched."""
        if not isinstance(self.in_memory, transformers.PreTrainedModel):
            raise SimlabError(
                f"'{self.name}' is no transformers model. If it wraps one, give that, as with .module or "
                ".get_base_model()."
            )
        tensors = (*self.in_memory.parameters(), *self.in_memory.buffers())
        twin = copy.deepcopy(self.in_memory, {id(tensor): tensor for tensor in tensors})
        # Where layers were taken out, the others still have their old places in the cache, which cannot have gaps.
        cached: list[Any] = [part for part in twin.modules() if isinstance(getattr(part, "layer_idx", None), int)]
        places = {old: new for new, old in enumerate(dict.fromkeys(part.layer_idx for part in cached))}
        for part in () if self.is_recurrent else cached:
            part.layer_idx = places[part.layer_idx]
        return twin.eval()

    @contextlib.contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            with guarding_downloads():
                yield
        except SimlabError:
            raise
        except Exception as error:  # Hubs, file formats and quantisers raise many types of exception.
            if is_out_of_memory(error):
                raise SimlabError(
                    self.out_of_memory(f"'{self.name}' does not fit in the memory of {self.device}.")
                ) from None
            cause = " ".join(str(error).split())[:400]
            raise SimlabError(
                f"Cannot load the {what} of '{self.name}'. Give a Hugging Face name or a checkpoint's folder. ({cause})"
            ) from None

    def out_of_memory(self, what: str, *cures: str) -> str:
        """Say `what` happened, and add the caller's `cures` and those that apply to this model."""
        dtype = self.loaded_dtype if "module" in vars(self) else self.dtype
        steps = [*cures, *["use --dtype bfloat16"] * (dtype in ("float32", "float64"))]
        if self.device.startswith("cuda:"):
            steps.append("use --device cuda, which spreads a model over every GPU and the CPU")
        steps += ["free some memory", "or use smaller or quantised weights"]
        advice = ", ".join(steps)
        return f"{what} {advice[0].upper()}{advice[1:]}."

    @contextlib.contextmanager
    def running(self, work: str, *cures: str) -> Iterator[None]:
        """Do some `work` that runs this model, or its drafter too. `cures` say how to make that work smaller."""
        try:
            with pass_conditions():
                yield
        except (RuntimeError, MemoryError, OSError) as error:
            if not is_out_of_memory(error):
                raise
            what = f"Memory ran out on {self.device} while {work}."
            raise PassTooLarge(self.out_of_memory(what, *cures)) from None

    @cached_property
    def stored_config(self) -> dict[str, Any]:
        """The raw config.json, which can be read even if transformers does not know the architecture."""
        with self._loading("config"):
            fields = transformers.PreTrainedConfig.get_config_dict(self.source)[0]
            if not fields:
                raise ValueError("it has no config.json")
            return fields

    @property
    def is_fast_dllm(self) -> bool:
        return str(self.stored_config.get("model_type")).lower().startswith("fast_dllm")

    @property
    def is_masked(self) -> bool:
        return any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in self.config.architectures or ())

    @cached_property
    def config(self) -> Any:
        with self._loading("config"):
            if self.is_fast_dllm:  # Its layers are Qwen2's, so the checkpoint's code is not needed.
                custom = ("model_type", "auto_map", "architectures")
                config = transformers.Qwen2Config(**{k: v for k, v in self.stored_config.items() if k not in custom})
            else:
                config = transformers.AutoConfig.from_pretrained(self.source, trust_remote_code=False)
            return without_hub_kernels(config)

    @cached_property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.source) or "tokenizer" in vars(self)

    @cached_property
    def tokenizer(self) -> Any:
        if not self.source:
            if self.target is None:
                raise SimlabError(f"'{self.name}' has no tokenizer. Give simlab.Model(model, tokenizer=tokenizer).")
            return self.target.tokenizer
        with self._loading("tokenizer"):
            config = transformers.PreTrainedConfig() if self.is_fast_dllm else self.config
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.source, config=config, trust_remote_code=False)
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise ValueError("it has no tokenizer files")
            return tokenizer

    @cached_property
    def eos(self) -> list[int]:
        """The tokens that end an output. simlab takes nothing else from a model's generation defaults."""
        ids = getattr(self.text_config, "eos_token_id", None)
        with contextlib.suppress(OSError):  # The checkpoint may have no generation_config.json.
            defaults = getattr(self.in_memory, "generation_config", None)
            stated = (defaults or transformers.GenerationConfig.from_pretrained(self.source)).eos_token_id
            ids = ids if stated is None else stated
        ids = self.tokenizer.eos_token_id if ids is None else ids
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    @property
    def vocab_size(self) -> int:
        return self.text_config.vocab_size

    @property
    def loader(self) -> Any:
        """The transformers class that builds the model."""
        if self.is_masked:
            return transformers.AutoModelForMaskedLM
        is_causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if not is_causal and type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText  # Mistral 3 and Qwen3-VL, for example, get text alone.
        return transformers.AutoModelForCausalLM

    @property
    def number_bytes(self) -> int:
        """The size of one number in the precision that the model loads in, going by its config."""
        dtype = self.config.dtype or self.text_config.dtype if self.dtype == "auto" else getattr(torch, self.dtype)
        return getattr(dtype, "itemsize", 4)

    def _without_weights(self) -> Any:
        with self._loading("config"), torch.device("meta"):
            return self.loader.from_config(copy.deepcopy(self.config))

    @cached_property
    def hidden_size(self) -> int:
        """The size of the hidden state that the output layer reads."""
        module = self._without_weights() if self.in_memory is None else self.module
        return module.get_output_embeddings().in_features

    @cached_property
    def weight_bytes(self) -> int:
        """The size of the loaded weights, from the config. Quantised ones count in full unless it states their bits."""
        module, table = self._without_weights(), quantisation(self.config)
        bits = table.get("bits") or (4 if table.get("load_in_4bit") else 8 if table.get("load_in_8bit") else None)
        plain = module.get_input_embeddings(), module.get_output_embeddings()
        linear = (layer for layer in module.modules() if isinstance(layer, torch.nn.Linear) and layer not in plain)
        saved = sum(layer.weight.numel() for layer in linear) * (self.number_bytes - bits / 8) if bits else 0
        return round(module.num_parameters() * self.number_bytes - saved)

    @property
    def fits_config(self) -> bool:
        """Whether the model has the weights that its config describes. One in memory may have lost or gained some."""
        return self.in_memory is None or self.module.num_parameters() == self._without_weights().num_parameters()

    @cached_property
    def module(self) -> Any:
        if self.in_memory is not None:
            return self._sharing_weights()
        with self._loading("weights"):
            where: dict[str, Any] = {"device_map": self.device}
            if self.device == "cuda":
                gpu, where = placement(self.weight_bytes, self.beside_bytes)
                self.home = f"cuda:{gpu}"
            module, report = self.loader.from_pretrained(
                self.source,
                config=self.config,
                dtype="auto" if self.dtype == "auto" else getattr(torch, self.dtype),
                trust_remote_code=False,
                use_kernels=None if downloads_allowed() else False,
                output_loading_info=True,
                **where,
            )
        if report["missing_keys"]:
            raise SimlabError(f"'{self.name}' lacks the weights {sorted(report['missing_keys'])[0]}, so it cannot run.")
        if quantisation(self.config).get("dequantize"):
            notify(
                "weights-widened",
                f"The quantised weights of {Path(self.name).name} run as {str(module.dtype).removeprefix('torch.')}, "
                "so their memory and times are those of a plain model. On a GPU, USE_HUB_KERNELS=1 lets transformers "
                "download the kernels that run them as they are stored.",
                self.name,
            )
        return module.eval().requires_grad_(False)

    def load(self) -> None:
        """Load the weights now, instead of on first use."""
        self.module  # noqa: B018

    def unload(self) -> None:
        for name in ("module", "input_device", "devices"):
            vars(self).pop(name, None)
        free_memory(self.device)

    @cached_property
    def input_device(self) -> torch.device:
        return _working_device(self.module.get_input_embeddings())

    @cached_property
    def devices(self) -> set[torch.device]:
        """The devices that the model computes on."""
        holders = (layer for layer in self.module.modules() if next(layer.parameters(recurse=False), None) is not None)
        return {device for device in map(_working_device, holders) if device.type != "meta"}

    @property
    def is_offloaded(self) -> bool:
        """Whether some weights did not fit on the GPUs, and so are fetched for every pass."""
        return any(weights.is_meta for weights in self.module.parameters())

    @property
    def loaded_dtype(self) -> str:
        return str(self.module.dtype).removeprefix("torch.")

    @cached_property
    def _arguments(self) -> set[str]:
        return set(inspect.signature(self.module.forward).parameters)

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether some layer keeps a state that cannot be cropped back to an earlier token."""
        return not set(getattr(self.text_config, "layer_types", None) or ()) <= _ATTENTION_LAYERS

    @property
    def takes_positions(self) -> bool:
        return "position_ids" in self._arguments

    @property
    def position_limit(self) -> int | None:
        """The longest sequence that the model was trained for. A masked model has none, as it reads only what fits."""
        return None if self.is_masked else getattr(self.text_config, "max_position_embeddings", None)

    def check_length(self, tokens: int, request_id: str) -> None:
        """Refuse a request that may pass the position limit, or only warn if the positions are rotary."""
        limit = self.position_limit
        if not limit or tokens <= limit:
            return
        if not getattr(self.text_config, "rope_parameters", None):
            raise SimlabError(
                f"Request '{request_id}' may reach {tokens} tokens, but '{self.name}' holds {limit}. "
                "Shorten the prompt, or lower --max-new-tokens."
            )
        message = f"Some requests may pass the {limit} positions that {Path(self.name).name} was trained for."
        notify("context-too-long", message, self.name)

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, device=self.input_device)

    def forward(self, ids: Any, keep: int, **inputs: Any) -> Any:
        """Run one pass over ids [rows, tokens], with logits for the last `keep` tokens only."""
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = keep
        # A padding id of the other model's larger vocabulary has no embedding here.
        result = self.module(input_ids=self.tensor(ids).clamp(max=self.vocab_size - 1), **inputs)
        result.logits = result.logits[:, -keep:]
        return result


ModelLike = Model | PathLike | torch.nn.Module


def as_model(model: ModelLike, dtype: str, device: str, label: str | None = None) -> Model:
    """Return the model as a `Model`. The `label` is for a module in memory, which has no name of its own."""
    is_module = isinstance(model, torch.nn.Module)
    opened = model if isinstance(model, Model) else Model(model, dtype, device, label=label if is_module else None)
    if opened.in_memory is None:
        note_checkpoint(opened.source)
    return opened


def versions() -> dict[str, str]:
    from simlab import __version__

    return {"simlab": __version__, "torch": str(torch.__version__), "transformers": transformers.__version__}
