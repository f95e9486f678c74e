"""The header of a trace, which says what was recorded and how."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_serializer, field_validator

from simlab.core.errors import SimlabError, explain_invalid, suggest
from simlab.core.limits import MAX_SIGNAL_NUMBERS
from simlab.core.notes import notify
from simlab.core.records import count
from simlab.traces.tree_shape import TreeShape, parse_trees

FORMAT_VERSION = 1
TRACE_KINDS = ("autoregressive", "block", "head", "tokens", "rounds", "lengths")  # Each has a class in `forms`.
USUAL_SIGNALS = ("confidence", "entropy", "top10_mass")
PROBABILITIES = ("confidence", "top10_mass", "top_probs")

_IMPORTED_METHODS = {"eagle3": "eagle3", "eagle3-three": "eagle3", "ngram": "ngram"}
_FURTHER_SIZES = (
    "longest_draft",
    "trained_width",
    "target_vocab_size",
    "drafter_vocab_size",
    "served_k",
    "flipped",
    "guessed_drafts",
)
_Size = Annotated[int, Field(ge=1, lt=2**31)]


class Header(BaseModel):
    """The first line of the open form. Keys that are not listed here are kept as they are."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    simlab_trace: int = Field(default=FORMAT_VERSION, ge=1)
    kind: str = "autoregressive"
    target: str | None = None
    drafter: str | None = None
    method: str | None = None  # This names the method, such as eagle3, where the kind does not.
    eos: list[Annotated[int, Field(ge=0, lt=2**31)]] = []
    max_new_tokens: _Size | None = None
    depth: int | None = Field(default=None, ge=0)
    block_size: _Size | None = None
    temperature: float = Field(default=0.0, ge=0)
    draft_sampling: Literal["greedy", "sample"] | None = None
    synthetic: bool = False  # The trace was drawn from a model of acceptance, and not recorded.
    free_drafter: bool = False  # For the kind 'lengths': the drafts take no pass, as with an n-gram drafter.
    drafts_assumed: bool = False  # For the kind 'rounds': the log had no draft lengths, so 'drafted' is its longest.
    # Each signal has a list of this length for each token, or one number if the length is 0.
    signals: dict[str, Annotated[int, Field(ge=0, le=MAX_SIGNAL_NUMBERS)]] = {}
    trees: tuple[TreeShape, ...] = ()
    token_text: dict[int, str] = {}

    @field_validator("eos", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, int) else value

    @field_validator("trees", mode="before")
    @classmethod
    def _shapes(cls, value: Any) -> Any:
        return parse_trees(value)

    @field_serializer("trees")
    def _named_sizes(self, shapes: tuple[TreeShape, ...]) -> list[dict[str, int]]:
        return [shape._asdict() for shape in shapes]

    @property
    def sampled_drafts(self) -> bool:
        return self.temperature > 0 and self.draft_sampling != "greedy"

    def get(self, key: str, default: Any = None) -> Any:
        """Return a key that the class does not declare, such as `dtype` or `versions`."""
        return (self.model_extra or {}).get(key, default)

    def fields(self) -> dict[str, Any]:
        """Return the header as JSON, without the keys that are at their defaults."""
        return {
            "simlab_trace": self.simlab_trace,
            "kind": self.kind,
            **self.model_dump(mode="json", exclude_defaults=True, exclude=None if self.trees else {"trees"}),
        }


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**31 and value == int(value)


def _migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a header from any release, with a missing `method` inferred from the drafter's name.

    A `method` that is no text, `trees` that are no list, or a size that is no whole number, are the user's own notes
    from before those keys had a meaning. They are kept under `<key>_note`.
    """
    sizes = {key: int(fields[key]) for key in _FURTHER_SIZES if _is_size(fields.get(key))}  # pandas may write 8 as 8.0.
    not_sizes = set(_FURTHER_SIZES) - set(sizes)
    fields = {f"{key}_note" if key in not_sizes else key: value for key, value in fields.items()} | sizes
    if not isinstance(fields.get("trees", ()), list | tuple):
        fields = fields | {"trees": (), "trees_note": fields["trees"]}
    method, name = fields.get("method"), str(fields.get("drafter"))
    if method is not None and not isinstance(method, str):
        return fields | {"method": None, "method_note": method}
    if fields.get("origin") == "FailFast":
        method = method or ("diffusion" if name.startswith("dllm_") else None)
    elif fields.get("kind") == "lengths":
        method = method or _IMPORTED_METHODS.get(name)
    return fields | {"method": method}


def parse_header(fields: dict[str, Any], where: str) -> Header:
    version = fields.get("simlab_trace")
    if version is None:
        raise SimlabError(
            f'{where}: not a trace, whose first line is a header like {{"simlab_trace": 1, "kind": ...}}. '
            "For another program's log, use `simlab import`."
        )
    if count(version, "the format version", where) > FORMAT_VERSION:
        raise SimlabError(
            f"{where}: trace format version {version} is newer than version {FORMAT_VERSION}, "
            "which this simlab reads. Upgrade simlab."
        )
    kind = fields.get("kind", "autoregressive")
    if kind not in TRACE_KINDS:
        raise SimlabError(f"{where}: unknown kind {kind!r}. {suggest(str(kind), TRACE_KINDS)}")
    for key in fields:
        if key not in Header.model_fields and key.lower() in Header.model_fields:
            raise SimlabError(f"{where}: write the header's key '{key}' in lower case.")
        meant = get_close_matches(key, ("max_new_tokens", "depth", "block_size", "temperature"), 1, 0.8)
        for name in ["eos"] if key.startswith("eos") else meant:
            if name not in fields:
                message = f"{where}: replay does not read the header's key '{key}'. Did you mean '{name}'?"
                notify("unread-header-key", message, key)
    try:
        return Header.model_validate(_migrated(fields))
    except ValidationError as error:
        raise SimlabError(f"{where}: in the header, {explain_invalid(error, Header.model_fields)}") from None
