"""A hardware profile: what each part of a round was timed at on one machine, for a target and its drafters."""

import re
from collections.abc import Iterable
from dataclasses import astuple
from itertools import takewhile
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from simlab.core import bundled
from simlab.core.errors import SimlabError, explain_invalid, public
from simlab.core.files import PathLike, plain_name, read_toml, several, write_text
from simlab.core.limits import check_range
from simlab.core.records import count
from simlab.drafters.methods import METHODS
from simlab.hardware import catalogue
from simlab.hardware.shapes import Shape

FORMAT_VERSION = 2

_SCALES_WITH = {
    "target_ms": ("target_ms", "verify_ms", "verify_token_ms", "verify_context_ms", "prefill_ms", "prefill_token_ms"),
    "draft_ms": ("draft_ms", "catchup_ms", "backlog_ms", "draft_context_ms", "draft_prefill_token_ms"),
}
# Trainers name every run's folders with these words and with numbers, so such a name does not say which model it is.
_CHECKPOINT_WORDS = "checkpoint checkpoints ckpt epoch global step iter final last latest best model gguf"


def _not_tiny(value: float) -> float:
    if 0 < value < 1e-9:  # Dividing by so small a time could overflow.
        raise ValueError("it is too small to be a time, which is at least 1e-9 ms")
    return value


_Time = Annotated[float, Field(gt=0, lt=1e9, strict=True), AfterValidator(_not_tiny)]
_Extra = Annotated[float, Field(ge=0, lt=1e9, strict=True)]
_DraftTime = Annotated[_Extra, AfterValidator(_not_tiny)]  # This is 0 for a drafter that costs nothing.
_Count = Annotated[int, Field(ge=1, lt=2**31)]


def _path_parts(name: str | None) -> list[str]:
    return [part for part in (name or "").split("/") if part.strip(".")]


def _is_generic(part: str) -> bool:
    return {*re.findall(r"[^-_.\d]+", part.lower())} <= {*_CHECKPOINT_WORDS.split()}


def short_name(name: str | None) -> str:
    """Return the end of a model's name or path that says which model it is, as in gpt2 or run1/checkpoint-500."""
    parts, first = _path_parts(name), -1
    while -first < len(parts) and _is_generic(parts[first]):
        first -= 1
    return "/".join(parts[first:])


def likeness(name: str, other: str) -> tuple[int, bool]:
    """Rank how alike two names or paths are: by how many of their last parts agree, and then by their equality."""
    pairs = zip(*(reversed(_path_parts(one.lower())) for one in (name, other)))
    return sum(takewhile(bool, (ours == theirs for ours, theirs in pairs))), name == other


def same_model(recorded: str | None, timed: str) -> bool:
    """Return whether two names may be those of one model. A missing name may be any model's."""
    needed = min(len(_path_parts(short_name(one))) for one in (recorded, timed))
    return likeness(recorded or "", timed)[0] >= needed


def interpolate(points: dict[int, float], where: Any) -> np.ndarray:
    """Interpolate linearly between the points. Beyond the last, continue at the last slope, but never fall."""
    xs, ys = np.array(sorted(points.items()), float).T
    slope = max((ys[-1] - ys[-2]) / (xs[-1] - xs[-2]), 0) if len(xs) > 1 else 0
    return np.interp(where, xs, ys) + slope * np.maximum(np.asarray(where) - xs[-1], 0)


class Timings(BaseModel):
    """The times of passes at one batch size. A curve's keys are the tokens that each request has in the pass."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    draft_ms: _DraftTime | None = None
    target_ms: _Time
    verify_ms: dict[_Count, _Time] = {}
    verify_estimated: bool = False

    @model_validator(mode="after")
    def _one_token_is_target_ms(self) -> Self:
        if abs(self.verify_ms.get(1, self.target_ms) / self.target_ms - 1) > 1e-3:
            raise ValueError("verify_ms at 1 token differs from target_ms, which is that same time. Remove it.")
        return self

    def verify(self, tokens: Any) -> np.ndarray:
        """Return the time of one target pass over this many tokens."""
        return interpolate(self.verify_ms | {1: self.target_ms}, tokens)


def _plausible(shape: Shape) -> Shape:
    sizes = np.hstack([np.ravel(field or 0) for field in astuple(shape)])
    if not (all(0 <= size < 1e18 for size in sizes) and shape.dense_weights and shape.bits and shape.active_share <= 1):
        raise ValueError("a shape needs weights and bits, no size below 0, and an active_share of at most 1")
    return shape


_Shape = Annotated[Shape, AfterValidator(_plausible)]


class DrafterTimes(BaseModel):
    """What one drafter costs."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    drafter: str = ""
    draft_ms: _DraftTime | None = None
    draft_round_ms: _Extra = 0.0
    backlog_ms: _Extra = 0.0
    own_signal_ms: _Extra | None = None
    catchup_ms: dict[_Count, _DraftTime] = {}
    width_factor: dict[_Count, _Time] = {}
    topk_factor: dict[_Count, _Time] = {}
    draft_context_ms: _Extra = 0.0
    draft_prefill_token_ms: _Extra = 0.0
    draft_shape: _Shape | None = None
    round_tokens: list[_Count] = []


class FurtherDrafter(DrafterTimes):
    """A table under [drafters], whose key is its method or any other word, such as its drafter's name."""

    method: str = ""
    batch_draft_ms: dict[_Count, _DraftTime] = {}


@public
class Profile(DrafterTimes, Timings):
    """The times of a target's and a drafter's passes on one machine. docs/hardware.md describes the keys."""

    simlab_profile: int = Field(default=FORMAT_VERSION, ge=1)
    name: str = "custom"
    description: str = ""
    source: str = ""
    notes: str = ""
    basis: Literal["stated", "measured", "published", "estimated"] = "stated"
    engine: str = ""
    device: str = ""
    target: str = ""
    method: str = ""
    whole_rounds: bool = False
    round_overhead_ms: _Extra = 0.0
    signal_ms: _Extra = 0.0
    verify_token_ms: _Extra = 0.0
    context_tokens: _Extra = 0.0
    fixed_context: bool = False
    verify_context_ms: _Extra = 0.0
    prefill_ms: _Extra = 0.0
    prefill_token_ms: _Extra = 0.0
    prefill_tokens: _Extra = 0.0
    smallest_batch: _Count = 1
    batch: dict[Annotated[int, Field(ge=2, lt=2**31)], Timings] = {}
    spread: dict[str, _Extra] = {}
    bandwidth_gbs: _Extra = 0.0
    tflops: _Extra = 0.0
    tensor_parallel: _Count = 1
    target_shape: _Shape | None = None
    drafters: dict[str, FurtherDrafter] = {}

    @model_validator(mode="after")
    def _positive_without_context(self) -> Self:
        if self.verify_context_ms * self.context_tokens >= min([self.target_ms, *self.verify_ms.values()]):
            raise ValueError("verify_context_ms times context_tokens is more than a whole target pass takes.")
        if self.draft_ms and self.draft_context_ms * self.context_tokens > self.draft_ms:
            raise ValueError("draft_context_ms times context_tokens is more than a whole drafter pass takes.")
        return self

    @model_validator(mode="after")
    def _each_method_once(self) -> Self:
        if self.method in self.drafters:
            raise ValueError(f"[drafters.{self.method}] times the profile's own method a second time. Keep one.")
        for name, further in self.drafters.items():
            if lacking := further.batch_draft_ms.keys() - self.batch.keys():
                raise ValueError(f"[drafters.{name}] times a batch of {min(lacking)}, which has no [batch] table.")
        return self

    @property
    def is_flat(self) -> bool:
        return not (self.verify_ms.keys() - {1} or self.verify_token_ms)

    @property
    def has_prefill(self) -> bool:
        return bool(self.prefill_ms or self.prefill_token_ms)

    @property
    def has_physics(self) -> bool:
        """Whether the physical model can price the target's passes."""
        return bool(self.target_shape and self.bandwidth_gbs and self.tflops)

    @property
    def prices_batches(self) -> bool:
        """Whether anything says what a batch costs."""
        return bool(self.batch) or not self.is_flat or self.has_physics

    @property
    def pricing(self) -> str:
        """The label that results carry: "estimated", "flat" or "curve"."""
        has_curve = not self.is_flat or any(level.verify_ms for level in self.batch.values())
        return "estimated" if self.basis == "estimated" else "curve" if has_curve else "flat"

    def catchup(self, tokens: Any) -> np.ndarray:
        """Return the time of the drafter's pass over a verified batch, which is 0 in an engine that runs none."""
        return interpolate({1: self.draft_ms or 0.0} | self.catchup_ms if self.catchup_ms else {1: 0.0}, tokens)

    def block_factor(self, width: int) -> float:
        """Return the time of a one-pass head's pass over a block of this width, as a multiple of `draft_ms`."""
        return float(interpolate(self.width_factor, width)) if self.width_factor and width else 1.0

    def step_factor(self, topk: Any) -> np.ndarray:
        """Return the time of the drafter's pass over the `topk` rows of a tree's step, as a multiple of `draft_ms`.

        Without a `topk_factor` this is an estimate, from the first of these curves that the profile has: the drafter's
        by tokens, the drafter's by batch size, or the target's.
        """
        batches = {size: level.draft_ms for size, level in self.batch.items() if level.draft_ms}
        if self.topk_factor:
            return interpolate({1: 1.0} | self.topk_factor, topk)
        if self.catchup(1):
            return np.maximum(self.catchup(topk) / self.catchup(1), 1)
        if batches and self.draft_ms:
            return np.maximum(interpolate({1: self.draft_ms} | batches, topk) / self.draft_ms, 1)
        return np.maximum(self.verify(topk) / self.target_ms, 1)

    def flattened(self) -> "Profile":
        """Return the profile as the flat formula sees it, with a drafter pass, a target pass, and nothing else."""
        return Profile(name=f"{self.name} (flat)", draft_ms=self.draft_ms, target_ms=self.target_ms)

    @property
    def timed_drafters(self) -> dict[str | None, tuple[str, str]]:
        """The name and the method of each drafter, by its key in `drafters`. Either may be empty."""
        further: dict[str | None, tuple[str, str]] = {
            key: (times.drafter, times.method or (key if key in METHODS or not times.drafter else ""))
            for key, times in self.drafters.items()
        }
        return {None: (self.drafter, self.method), **further}

    def with_drafter(self, times: DrafterTimes, method: str) -> "Profile":
        """Return the profile with these times in place of all its drafters'."""
        by_size = times.batch_draft_ms if isinstance(times, FurtherDrafter) else {}
        batch = {size: level.model_copy(update={"draft_ms": by_size.get(size)}) for size, level in self.batch.items()}
        fields = {name: getattr(times, name) for name in DrafterTimes.model_fields}
        return self.model_copy(update=fields | {"method": method, "batch": batch, "drafters": {}})

    def for_method(self, method: str) -> "Profile":
        """Return the profile with this method's times in place of the main drafter's, if it holds such times."""
        keys = (key for key, (_, timed) in self.timed_drafters.items() if method and timed == method)
        key = method if method in self.drafters else next(keys, None)
        return self if key is None else self.with_drafter(self.drafters[key], method)

    def for_drafter(self, name: str | None, method: str) -> "Profile":
        """Return the profile with no other model's times than those of the drafter of this name, if it holds them."""
        named = {key: one for key, (one, timed) in self.timed_drafters.items() if one and timed in ("", method)}
        keys = [key for key, one in named.items() if name and same_model(name, one)]
        if not keys:
            return self
        key = max(keys, key=lambda key: likeness(named[key], name or ""))
        chosen = self if key is None else self.with_drafter(self.drafters[key], method)
        copiers = {other: times for other, times in self.drafters.items() if not times.draft_ms and other != method}
        return chosen.model_copy(update={"drafters": copiers})

    def save(self, path: PathLike) -> None:
        """Write the profile as a TOML file."""
        import tomli_w

        def tidy(value: Any) -> Any:
            if isinstance(value, dict):
                return {str(key): tidy(item) for key, item in value.items()}
            return float(f"{value:.6g}") if isinstance(value, float) else value

        fields = self.model_dump(exclude_defaults=True, exclude_none=True, exclude={"name", "simlab_profile"})
        words = {key: value for key, value in fields.items() if isinstance(value, str)}
        text = tomli_w.dumps(tidy({"simlab_profile": FORMAT_VERSION} | words | fields))
        write_text(path, text, "hardware profile")


ProfileLike = Profile | PathLike


def make_profile(fields: dict[str, Any], where: str) -> Profile:
    """Return the profile with these fields, or refuse them in a message that begins with `where`."""

    def lowered(value: Any) -> Any:
        return {str(key).lower(): lowered(item) for key, item in value.items()} if isinstance(value, dict) else value

    fields = lowered(fields)
    version = fields.get("simlab_profile", FORMAT_VERSION)
    if count(version, "simlab_profile", where) > FORMAT_VERSION:
        raise SimlabError(f"{where}: profile format version {version} is newer than this simlab reads. Upgrade simlab.")
    for table in ("verify_ms", "catchup_ms", "width_factor", "topk_factor"):
        for key in fields[table] if isinstance(fields.get(table), dict) else ():
            if key in Profile.model_fields:
                raise SimlabError(f"{where}: '{key}' stands under [{table}]. Move it above the first table.")
    try:
        return Profile.model_validate(fields)
    except ValidationError as error:
        raise SimlabError(f"{where}: {explain_invalid(error, Profile.model_fields)}") from None


def _locate(name: PathLike) -> Path:
    try:
        return bundled.locate("hardware profile", name, bundled.profiles())
    except SimlabError as error:
        if catalogue.device_named(str(name)):
            raise SimlabError(
                f"{name} is a device, whose times depend on the models. It serves as --hardware beside a trace, and as "
                "--device in `simlab estimate --target` and `simlab profile --target-config`."
            ) from None
        close = [] if Path(name).suffix == ".toml" else catalogue.nearest(str(name), catalogue.devices())
        raise SimlabError(f"{error} The nearest devices are {', '.join(close)}." if close else str(error)) from None


@public
def load_profile(
    hardware: ProfileLike | None = None, *, draft_ms: float | None = None, target_ms: float | None = None
) -> Profile:
    """Load a bundled profile or a TOML file, or make a flat one. `draft_ms` and `target_ms` replace a profile's."""
    given = {key: value for key, value in (("draft_ms", draft_ms), ("target_ms", target_ms)) if value is not None}
    for key, value in given.items():
        if not isinstance(value, Real):
            raise SimlabError(f"{key} is one number here, and not {value!r:.40}. `simlab.sweep` takes several.")
    if hardware is None:
        if target_ms is None:
            raise SimlabError(
                "Say what to price on: --hardware NAME (`simlab hardware` lists them), or --draft-ms and --target-ms."
            )
        return make_profile(given, "--draft-ms and --target-ms")
    if not isinstance(hardware, Profile):
        path = _locate(hardware)
        hardware = make_profile({"name": plain_name(path).stem} | read_toml(path), str(hardware))
    if not given:
        return hardware
    fields = hardware.model_dump()
    if draft_ms is not None:
        fields["drafters"] = {name: times for name, times in fields["drafters"].items() if times["draft_ms"] is None}
    for key, value in given.items():  # The same model's other times keep their proportion to this one.
        scale = value / fields[key] if fields[key] else 1.0
        for holder in (fields, *fields["batch"].values()):
            for name in (name for name in _SCALES_WITH[key] if holder.get(name)):
                old = holder[name]
                holder[name] = {n: ms * scale for n, ms in old.items()} if isinstance(old, dict) else old * scale
        # A drafter's time that is given is that of whichever drafter it prices.
        fields |= {key: value} | (
            {"target": ""} if key == "target_ms" else {"drafter": "", "method": "", "round_tokens": []}
        )
    return make_profile(fields, hardware.name)


@public
def bundled_profiles() -> list[Profile]:
    """Return the profiles that come with simlab."""
    return [load_profile(path) for path in bundled.profiles().values()]


Hardware = ProfileLike | Iterable[ProfileLike] | None


def load_profiles(hardware: Hardware, draft_ms: float | None = None, target_ms: float | None = None) -> list[Profile]:
    """Load the profiles, and make their names distinct."""
    profiles: list[Profile] = []
    for item in several(hardware) or [None]:
        profile = load_profile(item, draft_ms=draft_ms, target_ms=target_ms)
        if any(other.name == profile.name for other in profiles):
            profile = profile.model_copy(update={"name": f"{profile.name} ({len(profiles) + 1})"})
        profiles.append(profile)
    return profiles


def optional_profile(hardware: ProfileLike | None, draft_ms: float | None, target_ms: float | None) -> Profile | None:
    """Load the profile if one is given. This serves jobs in which only a policy that reads costs needs a profile."""
    if hardware is None and target_ms is None:
        return None
    return load_profile(hardware, draft_ms=draft_ms, target_ms=target_ms)


_MAX_MS = 10**6


def verify_token_ms_of(profile: Profile) -> float:
    """Return what a further token adds to the target's pass, on average from one token to the verify curve's end."""
    return _rise_ms(profile) + profile.verify_token_ms


def _rise_ms(timings: Timings) -> float:
    last = max(timings.verify_ms, default=1)
    return max(timings.verify_ms[last] - timings.target_ms, 0) / (last - 1) if last > 1 else 0.0


def what_if(profile: Profile, verify_token_ms: float | None = None, overhead_ms: float | None = None) -> Profile:
    """Return the changed profile. A rising verify curve is stretched to `verify_token_ms`; any other is tilted."""
    if verify_token_ms is None and overhead_ms is None:
        return profile
    fields: dict[str, Any] = profile.model_dump()
    if overhead_ms is not None:
        check_range("--overhead-ms", overhead_ms, 0, _MAX_MS)
        fields["round_overhead_ms"] = float(overhead_ms)
    if verify_token_ms is not None:
        check_range("--verify-token-ms", verify_token_ms, 0, _MAX_MS)
        if _rise_ms(profile):
            gain = verify_token_ms / verify_token_ms_of(profile) - 1
            fields["verify_token_ms"] *= 1 + gain
            for level in (fields, *fields["batch"].values()):
                curve, plain_ms = level["verify_ms"], level["target_ms"]
                level["verify_ms"] = {n: ms + gain * max(ms - plain_ms, 0) for n, ms in curve.items() if n > 1}
        else:
            fields["verify_token_ms"] = float(verify_token_ms)
    return make_profile(fields, profile.name)
