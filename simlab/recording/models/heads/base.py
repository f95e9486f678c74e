"""The base classes of the families of heads, and the reading of their checkpoints.

H[i] denotes the input of the target's layer i, and H[N] the target's final hidden state.
"""

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import huggingface_hub
import torch
from accelerate.utils import align_module_device
from safetensors import safe_open
from transformers.utils import cached_file

from simlab.core.errors import SimlabError
from simlab.core.notes import notify
from simlab.engines.pairs import SPECULATORS
from simlab.hardware.shapes.head import TARGET_MTP
from simlab.recording.models.heads.vetting import check_files
from simlab.recording.models.model import Model

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Checkpoint:
    """A head's published config and weights, which are read without running any of the checkpoint's code.

    For the drafter `mtp`, they are in the target's checkpoint, and `in_target` is true.
    """

    def __init__(self, drafter: Model, target: Model) -> None:
        self.in_target = drafter.source == TARGET_MTP
        self._model = target if self.in_target else drafter
        self.name, self.device = self._model.name, drafter.device
        self.config: dict[str, Any] = self._model.stored_config
        # transformers leaves MTP layers out as it loads a target, so those always come from its files.
        self._source, self._in_memory = self._model.source, None if self.in_target else drafter.in_memory

    @property
    def variant(self) -> str:
        """The name that the config gives to its model: speculators' model type, or else the architecture."""
        return str(self.config.get("speculators_model_type") or next(iter(self.config.get("architectures") or ()), ""))

    @property
    def is_speculators(self) -> bool:
        return "speculators_model_type" in self.config

    def require(self, key: str, fields: dict[str, Any] | None = None) -> Any:
        """Return a setting that has no safe default, from `fields` or else from the top level of the config."""
        value = (self.config if fields is None else fields).get(key)
        if value is None:
            raise SimlabError(
                f"The config of '{self.name}' lacks '{key}'. Add the value that the head was trained with."
            )
        return value

    def _find(self, name: str) -> str | None:
        if self._in_memory is not None:
            return None
        return cached_file(self._source, name, _raise_exceptions_for_missing_entries=False)

    def file_names(self) -> list[str]:
        """Return the names at the top of the checkpoint. Where the Hub does not answer, those in the cache serve."""
        if self._in_memory is not None:
            return []
        if not Path(self._source).is_dir():
            with contextlib.suppress(Exception):  # The Hub's client raises many types of exception.
                return [name for name in huggingface_hub.list_repo_files(self._source) if "/" not in name]
        return [path.name for path in Path(cached_file(self._source, "config.json")).parent.iterdir()]

    def pickled(self, name: str) -> Any:
        """Return the tensors and plain values in a file of torch's, or None if there is no such file."""
        with self._model._loading(f"file {name}"):
            path = self._find(name)
            return path and torch.load(path, map_location="cpu", weights_only=True)

    def shards(self, names: tuple[str, ...] = _WEIGHT_FILES) -> dict[str, str]:
        """Return the file of each tensor, for weights that are stored in shards under one of these names."""
        with self._model._loading("weights"):
            index = next(filter(None, (self._find(f"{name}.index.json") for name in names)), None)
            return json.loads(Path(index).read_bytes())["weight_map"] if index else {}

    def _files(self, wanted: Callable[[str], bool]) -> list[str]:
        for name in _WEIGHT_FILES:
            if whole := self._find(name):
                return [whole]
            if shards := self.shards((name,)):
                needed = {shard for key, shard in shards.items() if wanted(key)}
                return [cached_file(self._source, shard) for shard in sorted(needed)]
        raise ValueError(f"it has no {' or '.join(_WEIGHT_FILES)}")

    def weights(self, wanted: Callable[[str], bool]) -> dict[str, torch.Tensor]:
        """Return the tensors whose stored names are `wanted`. Shards that hold none of them are not fetched."""
        if self._in_memory is not None:
            return {name: tensor.cpu() for name, tensor in self._in_memory.state_dict().items() if wanted(name)}
        tensors: dict[str, torch.Tensor] = {}
        with self._model._loading("weights"):
            for path in self._files(wanted):
                if path.endswith(".safetensors"):
                    with safe_open(path, "pt") as stored:
                        tensors |= {name: stored.get_tensor(name) for name in filter(wanted, stored.keys())}
                else:
                    pickled = torch.load(path, map_location="cpu", weights_only=True)
                    tensors |= {name: tensor for name, tensor in pickled.items() if wanted(name)}
        return tensors


ChainStep = tuple[torch.Tensor, torch.Tensor]  # A chain head's pass gives outputs for `logits`, and the next features.


@dataclass
class Visibility:
    """The keys that the rows of one pass may attend to. The rows of all drafts form one flat sequence."""

    positions: torch.Tensor  # The shape is [1, rows].
    seen: torch.Tensor  # This [rows, keys] mask is true for a row's context and for its draft.
    key_positions: torch.Tensor  # The shape is [keys].
    cache: Any  # This is the head's transformers Cache. Its keys and this pass's are the columns of `seen`.
    target_cache: Any  # The target's cache may hold tokens past the last one that any row sees.
    dtype: torch.dtype

    def mask(self, window: int | None = None, causal: bool = True) -> torch.Tensor:
        """Return the additive mask [1, 1, rows, keys]. A visible key is fewer than `window` positions away."""
        behind = self.positions[0, :, None] - self.key_positions
        seen = self.seen & (behind >= 0) if causal else self.seen
        if window:
            seen = seen & (behind.abs() < window)
        return torch.zeros_like(seen, dtype=self.dtype).masked_fill_(~seen, -math.inf)[None, None]


class Head(torch.nn.Module):
    """A drafter that reads its target's hidden states. It is built from the configs, and `load` reads the weights.

    If the family has `embed_tokens` or `lm_head` and the checkpoint lacks them, the target's are used, unscaled.
    """

    method: ClassVar[str]  # This is the method's name in a trace.
    in_target: ClassVar[bool] = False  # A head that is stored in the target's checkpoint is requested as `mtp`.
    taps: tuple[int, ...]  # The head reads these H[i], concatenated in this order.
    taps_normed = True  # This says whether H[N] has passed through the target's final norm.
    signals: tuple[str, ...] = ()  # The head gives these signals in addition to those of its distribution.
    float32_weights: tuple[str, ...] = ()  # Weights whose names end in one of these never take a lower precision.
    overflows_float16 = False  # If true, the head runs in bfloat16 beside a target in float16.
    extra_files: tuple[str, ...] = ()  # The family reads these files of tensors, beside the weights.
    logit_scale: float = 1
    logit_cap: float = 0  # A positive value soft-caps the logits.
    lm_head: torch.nn.Linear
    d2t: torch.Tensor | None  # With a reduced vocabulary, the head's token i is the target's i + d2t[i].

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        super().__init__()
        self.checkpoint, self.target = checkpoint, target
        self.dtype: torch.dtype | None = None  # Loading sets this, as a rule to the target's dtype.
        self.register_buffer("d2t", None)

    @property
    def device(self) -> str:
        """Where the head runs. If it may take any GPU, that is the one on which its target left it room."""
        if self.checkpoint.device == self.target.device == "cuda":
            self.target.load()
            return self.target.home
        return self.checkpoint.device

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        raise NotImplementedError

    def check_config(self) -> None:
        """Refuse any key of the config that the family does not understand, with `check_keys`."""
        raise NotImplementedError

    def check_checkpoint(self) -> None:
        self.check_config()
        if not self.in_target:
            known = {*self.extra_files, *self.checkpoint.shards().values()}
            check_files(self.checkpoint.name, self.checkpoint.file_names(), known)

    def header_fields(self) -> dict[str, Any]:
        """Return the fields that describe the head in a trace's header."""
        fields: dict[str, Any] = {"method": self.method}
        if not self.in_target:
            fields["head_layout"] = SPECULATORS if self.checkpoint.is_speculators else self.checkpoint.variant
        return fields if self.d2t is None else fields | {"head_vocab_reduced": True}

    def weight_name(self, stored: str) -> str | None:
        """Return this module's name for a stored tensor, or None to leave the tensor out."""
        return None if stored == "t2d" or stored.endswith("rotary_emb.inv_freq") else stored

    def stored_weights(self) -> dict[str, torch.Tensor]:
        """Return the checkpoint's tensors under this module's names. Override this to join or scale them."""
        stored = self.checkpoint.weights(lambda name: self.weight_name(name) is not None)
        return {str(self.weight_name(name)): tensor for name, tensor in stored.items()}

    def mismatch(self, cause: str) -> SimlabError:
        return SimlabError(
            f"The head '{self.checkpoint.name}' does not fit the target '{self.target.name}': {cause}. "
            "Give the target that the head was trained for."
        )

    def unsupported(self, what: str) -> SimlabError:
        return SimlabError(f"The head '{self.checkpoint.name}' has {what}, which simlab does not run.")

    def check_target(self, hidden_size: int, vocab_size: int, layers: int | None = None) -> None:
        """Refuse a target that does not have these sizes, or that lacks a tapped layer."""
        config = self.target.text_config
        sizes = {
            "hidden size": (hidden_size, config.hidden_size),
            "vocabulary size": (vocab_size, config.vocab_size),
            "layer count": (layers or config.num_hidden_layers, config.num_hidden_layers),
        }
        for what, (wanted, actual) in sizes.items():
            if wanted != actual:
                raise self.mismatch(f"it is for a {what} of {wanted}, and the target's is {actual}")
        if not self.taps or not all(type(tap) is int and 0 <= tap <= config.num_hidden_layers for tap in self.taps):
            raise self.mismatch(
                f"it reads the inputs of layers {list(self.taps)}, and the target has {config.num_hidden_layers} layers"
            )

    def _check_d2t(self, weights: dict[str, torch.Tensor]) -> None:
        """Refuse a stored `d2t` that does not fit, and drop one that changes nothing."""
        if self.d2t is None:
            d2t = weights.pop("d2t", torch.zeros(0))
            if 0 < d2t.numel() < self.target.vocab_size:
                raise SimlabError(
                    f"The d2t of '{self.checkpoint.name}' maps {d2t.numel()} tokens. Set 'draft_vocab_size' to "
                    "that in its config."
                )
            if d2t.any():
                raise self.unsupported("a d2t that renumbers a whole vocabulary")
        elif "d2t" in weights:
            ids = weights["d2t"].flatten() + torch.arange(weights["d2t"].numel())
            if ids.is_floating_point() or ids.min() < 0 or ids.max() >= self.target.vocab_size:
                raise self.mismatch("its d2t names tokens outside the target's vocabulary")

    def _borrow_from_target(self, weights: dict[str, torch.Tensor], wanted: dict[str, torch.Tensor]) -> None:
        module = self.target.module
        for name, layer in (
            ("embed_tokens", module.get_input_embeddings()),
            ("lm_head", module.get_output_embeddings()),
        ):
            if (key := f"{name}.weight") in wanted and key not in weights:
                with align_module_device(layer):  # The target's copy may be offloaded.
                    weights[key] = layer.weight.detach()
                if name == "lm_head" and "d2t" in weights:
                    ids = weights["d2t"] + torch.arange(len(weights["d2t"]))
                    weights[key] = weights[key][ids.to(weights[key].device)]
                if weights[key].shape != wanted[key].shape:
                    raise SimlabError(
                        f"'{self.checkpoint.name}' has no {name} among its weights, and the target's has another shape."
                    )

    def _check_weights(self, weights: dict[str, torch.Tensor], wanted: dict[str, torch.Tensor]) -> None:
        name = self.checkpoint.name
        if extra := sorted(weights.keys() - wanted.keys()):
            raise self.unsupported(f"the weights {extra[0]}, of a quantised head or another variant of {self.method}")
        if missing := sorted(wanted.keys() - weights.keys()):
            raise SimlabError(f"'{name}' lacks the weights {missing[0]}, so it cannot run as a head.")
        for key, tensor in weights.items():
            if wanted[key].is_floating_point() and not tensor.is_floating_point():
                raise self.unsupported(f"the weights {key} quantised to {str(tensor.dtype).removeprefix('torch.')}")
            if tensor.shape != wanted[key].shape:
                shapes = f"{list(tensor.shape)}, where its config calls for {list(wanted[key].shape)}"
                raise SimlabError(f"The weights {key} of '{name}' have the shape {shapes}.")

    def load(self) -> Self:
        if self.dtype is not None:
            return self
        with self.target.running(f"loading the head '{self.checkpoint.name}' beside its target"):
            weights, wanted, dtype = self.stored_weights(), self.state_dict(), self.target.module.dtype
            if dtype == torch.float16 and self.overflows_float16:
                dtype = torch.bfloat16
                notify(
                    "head-in-bfloat16",
                    f"The target is in float16, in which {self.method} heads can overflow, so this one runs in "
                    "bfloat16. An engine gives a head its target's precision, so serve with --dtype bfloat16.",
                    self.checkpoint.name,
                )
            self._check_d2t(weights)
            self._borrow_from_target(weights, wanted)
            self._check_weights(weights, wanted)
            for key, tensor in weights.items():
                precision = torch.float32 if key.endswith(self.float32_weights) else dtype
                weights[key] = tensor.to(self.device, precision if tensor.is_floating_point() else tensor.dtype)
            self.load_state_dict(weights, assign=True)
            self.to(self.device).eval().requires_grad_(False)
            self.dtype = dtype
        return self

    def reduce_vocabulary(self, size: int | None) -> int:
        """Expect a `d2t` if the head scores only `size` of the target's tokens. Return how many it scores."""
        if size and size != self.target.vocab_size:
            self.d2t = torch.zeros(size, dtype=torch.long)
        return size or self.target.vocab_size

    def target_ids(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the target's token ids for these columns of the head's logits."""
        return ids if self.d2t is None else ids + self.d2t[ids]

    def over_target_ids(self, probs: torch.Tensor) -> torch.Tensor:
        """Map probabilities [rows, the head's vocabulary] to [rows, the target's vocabulary]."""
        if self.d2t is None:
            return probs
        ids = self.target_ids(torch.arange(len(self.d2t), device=probs.device))
        return probs.new_zeros(len(probs), self.target.vocab_size).index_add_(1, ids, probs)

    def logits(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the logits [..., the head's vocabulary] for the outputs of the head's layers."""
        logits = self.lm_head(outputs)
        logits = logits if self.logit_scale == 1 else logits * self.logit_scale
        return torch.tanh(logits / self.logit_cap) * self.logit_cap if self.logit_cap > 0 else logits


class ChainHead(Head):
    """A head that drafts one token a pass. The row at position t joins the target's states at t to token t + 1."""

    has_cache = True  # Without a cache, rows attend only to the target's cache, and never advance from position t.

    def feature(self, states: torch.Tensor) -> torch.Tensor:
        """Return the input features of context rows, given the tapped states [1, rows, taps x hidden]."""
        return states

    def forward(self, tokens: torch.Tensor, features: torch.Tensor, view: Visibility) -> ChainStep:
        """Run tokens [1, rows] with their features [1, rows, size]."""
        raise NotImplementedError


class OnePassHead(Head):
    """A head that drafts a block in one pass. Its rows are the newest token, called the anchor, and then masks."""

    width: int  # The head was trained on blocks of this many rows, the anchor included.
    mask_token: int
    from_anchor = False  # If true, every row (the anchor too) predicts the next position instead of its own.

    def header_fields(self) -> dict[str, Any]:
        fields = super().header_fields() | {"trained_width": self.width}
        return fields | {"anchor_drafts": True} if self.from_anchor else fields

    def block_tokens(self, width: int) -> int:
        """Return the number of tokens that a block of this width drafts."""
        return width if self.from_anchor else width - 1

    def remember(self, states: torch.Tensor, view: Visibility) -> None:
        """Add to `view.cache` the keys and values of the tapped states [1, rows, taps x hidden]."""
        raise NotImplementedError

    def forward(self, tokens: torch.Tensor, view: Visibility) -> torch.Tensor:
        """Return the outputs [blocks, width, size] for tokens [blocks, width]. `view` orders the rows by block."""
        raise NotImplementedError

    def first_carried(self, outputs: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor | None:
        """Return the `carried` that `refine` gets at the first position, given the anchors' outputs and tokens."""
        return None

    def refine(
        self, logits: torch.Tensor, outputs: torch.Tensor, previous: torch.Tensor, carried: torch.Tensor | None
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor], torch.Tensor | None]:
        """Finish one position of each block, once `previous`, the target's id of the token before it, is chosen.

        Positions are refined from left to right. Return the logits [blocks, vocabulary] to draft from, the head's extra
        signals [blocks], and the next position's `carried`.
        """
        return logits, {}, None
