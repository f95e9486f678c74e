"""The plan of a sweep: which traces are replayed under which options, and at which costs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from os import PathLike, fspath
from typing import Any, NamedTuple, cast

from simlab.core.errors import SimlabError
from simlab.core.files import several
from simlab.core.notes import Note
from simlab.drafters.base import Drafter
from simlab.drafters.recorded import RECORDED, RecordedDrafter
from simlab.drafters.specs import DrafterChoice, spec_of
from simlab.drafters.stack import parts_of
from simlab.hardware.profile import Hardware, load_profile, short_name, what_if
from simlab.policies import Setting
from simlab.policies.base import PICK_HOOK, own_hook
from simlab.policies.specs import expand_values
from simlab.simulation.named_devices import estimated_on
from simlab.simulation.options import Options
from simlab.simulation.pairing import Pricing, Side, paired, profiles_for, same_outputs
from simlab.simulation.picking import team_of
from simlab.traces import Trace

Numbers = float | str | Iterable[float] | None  # This is one number, several, or a grid such as "1..6".


def numbers_in(name: str, given: Numbers) -> list[Any]:
    """Return the values of a cost or an acceptance. One that is not given has the one value None."""
    try:
        listed = expand_values(given) if isinstance(given, str) else several(given)
        return list(dict.fromkeys(value if value is None else float(value) for value in listed)) or [None]
    except (TypeError, ValueError) as error:
        cause = str(error) if isinstance(error, SimlabError) else "Write 2, [1, 3] or '1..6'."
        raise SimlabError(f"{name} takes numbers, and not {given!r:.40}. {cause}") from None


def named_at(name: str, values: dict[str, Any]) -> str:
    """Return a name with the values that set it apart within a grid."""
    return f"{name} ({', '.join(f'{key}={value:.10g}' for key, value in values.items())})" if values else name


class _CostPoint(NamedTuple):
    pricing: Pricing
    costs: dict[str, float]  # These are its values of the costs that the sweep varies.


def priced_at(
    sides: list[Side], hardware: Hardware, costs: dict[str, list[Any]]
) -> tuple[list[list[_CostPoint]], list[Note]]:
    """Return each side's pricings at each combination of the costs, and the caveats."""
    given, read = several(hardware), cache(load_profile)  # Each file is read once. A device depends on the trace.
    found = [[estimated_on(one, side.trace.header) for one in given] for side in sides]
    loaded = [[read(fspath(one)) if isinstance(one, str | PathLike) else one for one in own] for own in found]
    priced: list[list[_CostPoint]] = [[] for _ in sides]
    notes = []
    for draft_ms, target_ms, *others in product(*costs.values()):
        varied = {key: at for key, at in zip(costs, (draft_ms, target_ms, *others)) if len(costs[key]) > 1}
        offered = [profiles_for(side.trace.header, own, draft_ms, target_ms) for side, own in zip(sides, loaded)]
        pricings, caveats = paired(sides, offered)
        notes += caveats
        for own, (profile, machine, shared) in ((own, one) for own, its in zip(priced, pricings) for one in its):
            profile = what_if(profile, *others).model_copy(update={"name": named_at(profile.name, varied)})
            own.append(_CostPoint(Pricing(profile, named_at(machine, varied), shared), varied))
    return priced, notes


class SweepRun(NamedTuple):
    """One call of `score_trace` within a sweep."""

    name: str
    trace: Trace
    options: Options
    settings: list[Setting] | None  # None stands for the usual ones.
    priced: list[_CostPoint]
    outputs: str  # This names the first trace that has the same target and outputs.


def runs_of(
    sides: dict[str, Side], priced: dict[str, list[_CostPoint]], cases: list[Options], settings: list[Setting] | None
) -> Iterator[SweepRun]:
    """Yield each trace under each case. A policy that picks its drafters takes the traces of one output together."""
    groups, picking = same_outputs(sides), [one for one in settings or () if own_hook(type(one), PICK_HOOK)]
    for (name, side), case in product(sides.items(), cases):
        first = next(first for first, names in groups.items() if name in names)
        is_team = bool(picking) and len(groups[first]) > 1 and case.drafter == RECORDED
        if (alone := [one for one in settings or () if one not in picking] if is_team else settings) != []:
            yield SweepRun(name, side.trace, case, alone, priced[name], first)
        if is_team and name == groups[first][-1]:
            traces = {one: sides[one].trace for one in groups[first]}
            stack, pricings = team_of(traces, [[one.pricing for one in priced[member]] for member in traces])
            costs = {one.pricing.machine: one.costs for one in priced[first]}
            team = [_CostPoint(pricing, costs[pricing.machine]) for pricing in pricings]
            yield SweepRun("+".join(traces), traces[first], replace(case, drafter=stack), picking, team, first)


def drafter_name(run: SweepRun, drafter: Drafter, runs: list[SweepRun]) -> str:
    """Name a drafter as a ranking does: a recorded one by its model, or by its trace if another has that name too."""
    if not any(isinstance(part, RecordedDrafter) for part in parts_of(drafter)):
        return drafter.spec
    model, own = short_name(run.trace.header.drafter), spec_of(cast(DrafterChoice, run.options.drafter))
    traces = {other.trace for other in runs if other.outputs == run.outputs}
    namesakes = [trace for trace in traces if short_name(trace.header.drafter) == model]
    return own.replace(RECORDED, model if model and len(namesakes) == 1 else run.name)
