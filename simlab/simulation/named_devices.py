"""Finds the profile of a trace's own models, from a device's name or among the drafters that a profile times."""

import re
from pathlib import Path
from typing import TypeVar

from simlab.core import bundled
from simlab.core.errors import SimlabError
from simlab.drafters.specs import drafter_for
from simlab.hardware import catalogue
from simlab.hardware.profile import Profile, ProfileLike, load_profile
from simlab.traces import Header

_Hardware = TypeVar("_Hardware")


def estimated_on(hardware: _Hardware, header: Header) -> _Hardware | Profile:
    """Return the estimated profile of a trace's own models if `hardware` names a device, and otherwise `hardware`.

    A name such as "2xh100-sxm" splits the models over that many devices.
    """
    if not isinstance(hardware, str) or hardware.lower() in bundled.profiles():
        return hardware
    several = re.fullmatch(r"(\d{1,4}) ?x[ -]?(.+)", hardware.lower())
    count, device = (int(several[1]), several[2]) if several else (1, hardware)
    if hardware.lower().endswith(".toml") or not catalogue.device_named(device) or Path(hardware).is_file():
        return hardware
    # The engines' modules would slow the start of every replay.
    from simlab.engines.profiling.from_names import recorded_models_on

    return recorded_models_on(hardware, device, count, header)


def with_drafter_of(header: Header, profile: Profile) -> Profile:
    """Return the profile with the trace's drafter as its main one, if it times that among others."""
    if not profile.drafters or header.kind == "tokens":
        return profile
    method = drafter_for(header).method.name
    names = [name for name, timed in profile.timed_drafters.values() if name and timed in ("", method)]
    if len(names) > 1 and not (header.drafter or header.free_drafter):
        raise SimlabError(
            f"'{profile.name}' times {' and '.join(names)}, but the trace names no drafter. Set 'drafter' in its "
            "header, or give a profile of one."
        )
    return profile.for_drafter(header.drafter, method)


def on_device(hardware: ProfileLike | None, header: Header) -> Profile | None:
    """Return the profile that `hardware` stands for beside a trace with this header, or None if it is not given."""
    return None if hardware is None else with_drafter_of(header, load_profile(estimated_on(hardware, header)))
