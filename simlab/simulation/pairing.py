"""Which profile prices which trace, where several are given, and which of those profiles are of one machine.

Two traces are *rivals* if they hold different drafters of one target. A profile that times one's drafter never prices
the other. A profile that times neither prices both, as a what-if, and they are then not ranked.
"""

import zlib
from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from simlab.core import bundled
from simlab.core.errors import SimlabError
from simlab.core.files import several
from simlab.core.notes import Note
from simlab.core.records import is_parquet
from simlab.drafters.specs import drafter_for
from simlab.hardware.profile import Hardware, Profile, likeness, load_profiles, same_model, short_name
from simlab.simulation.named_devices import estimated_on, on_device, with_drafter_of
from simlab.traces import Header, Trace, TraceLike, load_trace
from simlab.traces.native import has_header
from simlab.traces.trace import is_plain_export

Traces = TraceLike | Iterable[TraceLike]
_REPEATS_WITHIN = 1.25  # Two timings of one target on one machine lie within this factor of each other.


def each_trace(given: Any) -> list[Any]:
    """Return one trace or several as a list, with each folder replaced by the traces in it, in order of their names."""
    found = []
    for item in several(given):
        if not isinstance(item, str | Path) or str(item).lower() in bundled.traces() or not Path(item).is_dir():
            found.append(item)
            continue
        files = (path for path in sorted(Path(item).glob("[!.]*")) if path.suffix in (".parquet", ".jsonl"))
        traces = [str(path) for path in files if (has_header if is_parquet(path) else is_plain_export)(path)]
        if not traces:
            raise SimlabError(f"{item} is a folder with no trace in it.")
        found += traces
    return found


def named_traces(traces: Traces) -> dict[str, Trace]:
    """Load the traces, and return them under distinct names."""
    loaded = [load_trace(trace) for trace in each_trace(traces)]
    if not loaded:
        raise SimlabError("No trace is given.")
    for names in ([trace.name for trace in loaded], [trace.source for trace in loaded]):
        if len(set(names)) == len(names):
            return dict(zip(names, loaded))
    return {f"{trace.name} ({number})": trace for number, trace in enumerate(loaded, 1)}


def fingerprints(trace: Trace) -> tuple[int, int]:
    """Return checksums of the prompts, and of the prompts with their outputs. Neither depends on their order."""
    prompts = outputs = 0
    for row_group in trace.outlines():
        for row, (name, size) in enumerate(zip(row_group.ids, row_group.tokens.tolist())):
            prompt = zlib.crc32(row_group["prompt"].row(row).tobytes() or name.encode())
            output = row_group["output"].row(row).tobytes() or str(size).encode()
            prompts, outputs = prompts + prompt, outputs + zlib.crc32(output, prompt)
    return prompts, outputs


def profiles_for(header: Header, hardware: Hardware, draft_ms: float | None, target_ms: float | None) -> list[Profile]:
    """Return the profiles that are on offer to a trace. A `draft_ms` replaces that of the trace's own drafter."""
    load: Any = estimated_on if draft_ms is None else on_device
    return load_profiles([load(one, header) for one in several(hardware)], draft_ms, target_ms)


class Pricing(NamedTuple):
    """A profile with a trace's own drafter as its main one."""

    profile: Profile
    machine: str  # Profiles that time different drafters beside one target on one machine share this name.
    shared: Note | None = None  # This says that a rival is priced at the same cost, which may be neither's own.


class Side(NamedTuple):
    """What pairing needs to know of a trace. Get one from `side_of`."""

    trace: Trace
    outputs: int  # This is the second of its `fingerprints`.
    method: str | None  # This is None if no model of the trace is replayed, so that any profile can price it.

    @property
    def pair(self) -> tuple[object, ...]:
        """Traces of one pair have the same costs. A drafter with no name is like no other."""
        return short_name(self.trace.header.target), self.trace.header.drafter or self.trace.path, self.method

    def rivals(self, other: "Side") -> bool:
        ours, theirs = self.trace.header, other.trace.header
        if not (self.method and other.method and same_model(ours.target, theirs.target or "")):
            return False
        dtypes = ours.get("drafter_dtype"), theirs.get("drafter_dtype")
        if all(dtypes) and dtypes[0] != dtypes[1] and self.outputs == other.outputs:
            return True  # One checkpoint has another cost in another precision.
        is_named = all((ours.target, theirs.target, ours.drafter, theirs.drafter))
        return self.pair[1:] != other.pair[1:] and (is_named or self.outputs == other.outputs)

    @property
    def label(self) -> str:
        return self.trace.header.drafter or self.trace.name


def side_of(trace: Trace, outputs: int, drafters: Iterable[Any] = (None,)) -> Side:
    """Return the side of a trace on which these drafters are to be replayed."""
    replayed = (drafter_for(trace.header, drafter) for drafter in drafters if trace.header.kind != "tokens")
    return Side(trace, outputs, next((drafter.method.name for drafter in replayed if drafter.cost.passes), None))


def same_outputs(sides: dict[str, Side]) -> dict[str, list[str]]:
    """Return the names of the traces that share a target and its outputs, under the name of the first."""
    groups: dict[str, list[str]] = {}
    for name, (trace, outputs, _) in sides.items():
        alike = (first for first in groups if sides[first].outputs == outputs)
        targets = ((first, [sides[other].trace.header.target or "" for other in groups[first]]) for first in alike)
        first = next((first for first, of in targets if all(same_model(trace.header.target, one) for one in of)), name)
        groups.setdefault(first, []).append(name)
    return groups


def _owners(profile: Profile, sides: list[Side]) -> list[Side]:
    """Return the sides whose drafter the profile times, by its name or as the only one of its method."""
    owners: list[Side] = []
    for name, method in sorted(profile.timed_drafters.values(), reverse=True):  # Those with names come first.
        closeness = {}
        for side in sides:
            header = side.trace.header
            of_target = same_model(header.target, profile.target)
            if name and header.drafter and same_model(header.drafter, name) and method in ("", side.method):
                closeness[side] = likeness(header.drafter, name), of_target
            elif not name and method == side.method and of_target and side not in owners:
                closeness[side] = (0, False), True
        closest = [side for side, rank in closeness.items() if rank == max(closeness.values())]
        if not any(one.rivals(other) for one, other in combinations(closest, 2)):
            owners += closest
    return owners


def _may_be_one_machine(one: Profile, other: Profile, within: float = _REPEATS_WITHIN) -> bool:
    facts = ((one.device, other.device), (one.engine, other.engine))
    if any(ours and theirs and ours.lower() != theirs.lower() for ours, theirs in facts):
        return False
    is_alike = max(one.target_ms, other.target_ms) <= within * min(one.target_ms, other.target_ms)
    return is_alike and same_model(one.target, other.target) and one.tensor_parallel == other.tensor_parallel


class _OfferedProfile(NamedTuple):
    profile: Profile
    takers: list[Side]  # It is on offer to these sides, which have models.
    timed: list[Side]  # It says that it times their drafters.

    @property
    def owners(self) -> list[Side]:
        """The sides whose cost it holds. A profile that was given for one pair alone is that pair's."""
        return self.takers if len({side.pair for side in self.takers}) == 1 else self.timed

    def is_rivals(self, side: Side) -> bool:
        return side not in self.owners and any(map(side.rivals, self.owners))


def _machines(offers: list[_OfferedProfile], within: float = _REPEATS_WITHIN) -> list[list[_OfferedProfile]]:
    """Group the profiles by machine. A group that times a drafter twice is of several, which only equal times join."""
    groups: list[list[_OfferedProfile]] = []
    for offer in offers:
        alike = (group for group in groups if offer.owners and group[0].owners)
        fits = (g for g in alike if all(_may_be_one_machine(offer.profile, one.profile, within) for one in g))
        if (group := next(fits, None)) is None:
            groups.append(group := [])
        group.append(offer)
    machines = []
    for group in groups:
        pairs = [pair for offer in group for pair in {side.pair for side in offer.owners}]
        if len(set(pairs)) == len(pairs) and any(one.is_rivals(side) for one in group for side in group[0].owners):
            machines.append(group)
        else:
            machines += _machines(group, 1) if within > 1 else [[offer] for offer in group]
    return machines


def _machine_name(machine: list[_OfferedProfile], offers: list[_OfferedProfile]) -> str:
    names, device = dict.fromkeys(offer.profile.name for offer in machine), machine[0].profile.device
    is_telling = device and [offer for offer in offers if offer.profile.device == device] == machine
    return device if len(names) > 1 and is_telling else " + ".join(names)


def _how_to_time(side: Side | None = None) -> str:
    name = side and side.trace.header.drafter
    example = f', as in drafter = "{name}"' if name else ""
    return (
        "`simlab profile --target T --drafter A --drafter B` times each. A profile of your own must name its drafter "
        f"as the trace's header does{example}."
    )


def _check_told_apart(offers: list[_OfferedProfile]) -> None:
    """Refuse several costs on one machine, if one of them might be any rival's."""
    for offer in (offer for offer in offers if not offer.owners):
        rival = next((one for one, other in combinations(offer.takers, 2) if one.rivals(other)), None)
        for other in (other.profile for other in offers if rival):
            if other.draft_ms != offer.profile.draft_ms and _may_be_one_machine(offer.profile, other):
                raise SimlabError(
                    f"'{offer.profile.name}' and '{other.name}' hold two costs of drafting on one machine, but "
                    f"'{offer.profile.name}' does not say which of these drafters it times. {_how_to_time(rival)}"
                )


def _usable(side: Side, offers: list[_OfferedProfile]) -> list[_OfferedProfile]:
    """Return the side's own profiles, and nobody's. With none of its own, it may borrow any but a rival's."""
    has_own = any(side in offer.owners for offer in offers)
    usable = [one for one in offers if side in one.owners or not (one.is_rivals(side) or (has_own and one.owners))]
    if not usable:
        raise SimlabError(
            f"No profile times {side.label}, the drafter of {side.trace.source}: '{offers[0].profile.name}' holds the "
            f"cost of {offers[0].owners[0].label}. {_how_to_time(side)}"
        )
    return usable


def paired(sides: Sequence[Side], offered: Sequence[list[Profile]]) -> tuple[list[list[Pricing]], list[Note]]:
    """Return the pricings of each side, out of the profiles that are on offer to it, and the caveats."""
    if len(sides) == 1:
        return [[Pricing(with_drafter_of(sides[0].trace.header, one), one.name) for one in offered[0]]], []
    offers: list[_OfferedProfile] = []
    for profile in (profile for profiles in offered for profile in profiles):
        if all(profile != offer.profile for offer in offers):
            takers = [side for side, profiles in zip(sides, offered) if side.method and profile in profiles]
            offers.append(_OfferedProfile(profile, takers, _owners(profile, takers)))
    _check_told_apart(offers)
    machines: dict[str, list[_OfferedProfile]] = {}
    for machine in _machines(offers):
        name = _machine_name(machine, offers)
        if any(offer.is_rivals(side) for offer in machines.get(name, ()) for side in machine[0].takers):
            name = f"{name} ({len(machines) + 1})"
        machines.setdefault(name, []).extend(machine)
    machine_of = {id(offer): name for name, machine in machines.items() for offer in machine}
    by_side = [[next(one for one in offers if one.profile == profile) for profile in given] for given in offered]
    used = [_usable(side, own) for side, own in zip(sides, by_side)]
    pricings: list[list[Pricing]] = []
    notes = []
    for side, own in zip(sides, used):
        rivals = [offer for other, theirs in zip(sides, used) if side.rivals(other) for offer in theirs]
        pricings.append([])
        for offer in own:
            name, shared = machine_of[id(offer)], None
            costs = [one.profile.draft_ms for one in rivals if machine_of[id(one)] == name]
            if side not in offer.timed and offer.profile.draft_ms in costs:
                text = f"On '{name}', several drafters are priced at one cost, so they are not ranked."
                notes.append(shared := Note("shared-cost", text, name, "void", _how_to_time()))
            pricings[-1].append(Pricing(with_drafter_of(side.trace.header, offer.profile), name, shared))
        for name in sorted({machine_of[id(one)] for one in rivals} - {pricing.machine for pricing in pricings[-1]}):
            text = f"No profile times {side.label} on the machine of '{name}', so it is not ranked there."
            step = "Profiles are of one machine if they agree on device, engine and target, and nearly on target_ms."
            notes.append(Note("drafter-untimed", text, side.label, step=step))
    return pricings, notes
