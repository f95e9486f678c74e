"""The notes on a profile: which parts of a question it has not timed, and whether it times the right models."""

import re

import numpy as np

from simlab.core.errors import number_of
from simlab.core.notes import Note, listed
from simlab.hardware.passes import Passes
from simlab.hardware.profile import Profile, same_model, short_name

_NOISY_SPREAD = 0.2  # This is a rule of thumb. The bundled profile from a shared machine has 0.13.
_GGUF_ENDING = re.compile(r"([-._](i?q\d\w*|b?f16|f32))?\.gguf$", re.IGNORECASE)


def _unquantised(name: str | None) -> str:
    return _GGUF_ENDING.sub("", name or "")


def noise_caveats(profile: Profile) -> list[Note]:
    """Return a note if the target's passes were timed so unevenly that the verify curve's shape may be chance."""
    spread = profile.spread.get("target", 0)
    if spread <= _NOISY_SPREAD:
        return []
    text = f"'{profile.name}' is noisy: its times spread by {spread:.0%}. Measure it again on an idle machine."
    return [Note("noisy-profile", text, profile.name)]


def untimed_parts(passes: Passes, size: int, longest_drafted: int) -> list[str]:
    """Name what the profile has not timed, of rounds with drafts of up to this length in a batch of this size."""
    untimed_at = np.flatnonzero(~passes.is_timed[: longest_drafted + 1])
    if not len(untimed_at):
        return passes.untimed
    if not untimed_at[0]:
        return [f"a batch of {size}", *passes.untimed]
    batch = f" for each of {size} requests" if size > 1 else ""
    return [f"a pass over more than {number_of(int(untimed_at[0]), 'token')}{batch}", *passes.untimed]


def profile_caveats(profile: Profile, untimed: list[str]) -> list[Note]:
    """Return the notes that say why a result on this profile has a wide range. `untimed` are its `untimed_parts`."""
    notes, name = noise_caveats(profile), f"'{profile.name}'"
    if profile.basis == "estimated":
        text, step = f"{name} is estimated, not measured.", "`simlab profile` measures a machine."
        return [Note("estimated-profile", text, profile.name, "void", step), *notes]
    if untimed:
        notes.append(listed("untimed", f"{name} has not timed {{}}. The range allows for that.", untimed, profile.name))
    return notes


def prefill_caveats(profile: Profile, size: int, with_prefill: bool) -> list[Note]:
    """Say where prefill is left out of a batch that it would stall."""
    if size > 1 and profile.prefill_tokens and not with_prefill:
        text = f"'{profile.name}' is timed without the stalls for prefill, which bring a speedup closer to 1."
        step = "--with-prefill counts them."
        return [Note("stalls-left-out", text, profile.name, step=step)]
    return []


def pairing_caveats(target: str | None, drafter: str | None, profile: Profile) -> list[Note]:
    """Return a note if the profile times other models than these."""
    if same_model(target, profile.target) and same_model(drafter, profile.drafter):
        return []
    recorded = " with ".join(filter(None, map(short_name, (target, drafter))))
    timed = " with ".join(filter(None, map(short_name, (profile.target, profile.drafter))))
    effect = "so the speedups predict neither pair"
    if same_model(*map(_unquantised, (target, profile.target))) and same_model(
        *map(_unquantised, (drafter, profile.drafter))
    ):
        effect = (
            "the same models at another precision, which may change some tokens. Record the files that you will run"
        )
    text = f"The recording is of {recorded}, but '{profile.name}' times {timed}, {effect}."
    return [Note("other-models", text, profile.name, "void")]
