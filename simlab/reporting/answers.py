"""What the page says first: the best drafter, policy and setting for each machine and data set."""

import inspect
import math
from typing import Any, NamedTuple

from simlab.core.errors import number_of
from simlab.core.metrics import SPEEDUPS
from simlab.policies import Setting
from simlab.policies.fields import value_text
from simlab.policies.traits import fixed_length, role_of
from simlab.reporting.cases import Case
from simlab.simulation.choice import verdict_words
from simlab.simulation.statistics.resampling import Estimate, best_and_ties
from simlab.simulation.sweeps.results import surer_row


class Entrant(NamedTuple):
    case: Case
    family: str
    setting: Setting  # This is the family's fastest setting.
    speedup: Estimate  # It is scored on held-out prompts, and has a 95% interval.

    @property
    def row(self) -> Any:
        """Its row of the comparison's `methods`."""
        return self.case.comparison.methods.set_index("family").loc[self.family]


class Ranking(NamedTuple):
    target: str
    dataset: str
    cases: list[Case]
    best: Entrant
    ties: list[Entrant]  # The fastest comes first.
    is_clear: bool  # Whether the best has rivals, and beats all of them and plain decoding beyond noise.
    is_ranked: bool  # Drafters that are priced at one cost are not, as it may be neither's own.


def ranking_of(cases: list[Case]) -> Ranking:
    """Rank all the policies of these cases, apart from the oracle."""
    entrants = {
        (index, family): Entrant(case, family, case.comparison.policies[spec], case.comparison.held_out[family].speedup)
        for index, case in enumerate(cases)
        for family, spec in case.comparison.methods.query("role != 'bound'")[["family", "policy"]].to_numpy()
    }
    scores = {(index, family): cases[index].comparison.held_out[family] for index, family in entrants}
    best, ties = best_and_ties(scores)
    is_ranked = len(cases) == 1 or all(note.code != "shared-cost" for case in cases for note in case.voiding)
    is_clear = is_ranked and len(entrants) > 1 and not ties and entrants[best].speedup.low > 1
    first = cases[0]
    return Ranking(
        first.target, first.dataset, cases, entrants[best], [entrants[key] for key in ties], is_clear, is_ranked
    )


def rankings(cases: list[Case]) -> list[Ranking]:
    """Return a ranking for each target and data set, which is each column of each part of the main table."""
    places = dict.fromkeys((case.target, case.dataset) for case in cases)
    return [ranking_of([case for case in cases if (case.target, case.dataset) == place]) for place in places]


_NAMED_TIES = 5
_FIDELITY_WARNINGS = {
    "bounded": "The figure is bounded, not exact: some drafts ran past the recording.",
    "estimated": "The figure is an estimate: a model filled in what was never recorded.",
}


class CaseAnswer(NamedTuple):
    """The answer of one case."""

    best: Entrant
    finding: str
    details: list[str]
    standing: str = ""  # Among the other drafters of its target, machine and prompts, it is "fastest" or a "tie".

    @property
    def fields(self) -> dict[str, Any]:
        """Its row of the table of all the cases."""
        case, row = self.best.case, self.best.row
        names = {"machine": case.machine, "target": case.model, "dataset": case.dataset, "drafter": case.drafter}
        figures = {key: row[key] for key in ("policy", "fidelity", *SPEEDUPS)}
        return (
            names
            | figures
            | {"pricing": case.comparison.profile.pricing, "standing": self.standing, "void": bool(case.voiding)}
        )


def rule_of(setting: Setting) -> str:
    """Return the first paragraph of the policy's docstring."""
    words = inspect.cleandoc(type(setting).__doc__ or "").partition("\n\n")[0]
    return " ".join(words.replace("`", "'").split()) or "A policy of your own, whose class has no docstring."


def explained_policies(cases: list[Case]) -> dict[str, dict[str, Any]]:
    """Return the rule and the parameters of each policy in these cases."""
    settings = (case.comparison.policies[spec] for case in cases for spec in case.comparison.methods["policy"])
    return {
        setting.name: {
            "rule": rule_of(setting),
            "parameters": {key: field.help for key, field in setting.parameters().items() if field.help},
        }
        for setting in settings
    }


def _in_words(setting: Setting) -> str:
    if (length := fixed_length(setting)) is not None:
        return f"a fixed draft length of {number_of(length, 'token')} ({setting.spec})"
    values = ", ".join(f"{key}={value_text(value)}" for key, value in setting.values.items())
    named = "a tree of drafts" if role_of(setting) == "tree" else f"the policy '{setting.name}'"
    return f"{named} ({values})" if values else named


def _finding(best: Entrant, leads: bool) -> str:
    row, choice = best.row, f"the drafter {best.case.drafter} with {_in_words(best.setting)}"
    value, low, high = (f"{row[key]:.2f}" for key in SPEEDUPS)
    spread = f", in a range of {low} to {high}" if low != high else ", if the profile's times hold"
    if row["speedup"] <= 1:
        return (
            f"Speculation {verdict_words(row)} here. The best choice, {choice}, runs at {value} times the speed of "
            f"plain decoding{spread}."
        )
    lead = "The fastest" if leads else "The best of this case"
    return f"{lead} is {choice}. It runs {value} times as fast as plain decoding{spread}."


def _ties(ranking: Ranking) -> list[str]:
    if math.isnan(ranking.best.speedup.low):
        return ["One prompt cannot show what is noise, so another policy may be as good."]
    if not ranking.ties:
        return ["It is ahead of every other policy, beyond noise."] if ranking.is_clear else []
    names = [
        f"{tie.setting.spec if tie.family == 'static' else tie.family} ({tie.speedup.value:.2f})"
        for tie in ranking.ties[:_NAMED_TIES]
    ]
    if len(ranking.ties) > _NAMED_TIES:
        names.append(f"and {len(ranking.ties) - _NAMED_TIES} more")
    return [f"Within noise of it, and so perhaps as good: {', '.join(names)}."]


def _details(ranking: Ranking) -> list[str]:
    best, setting, details = ranking.best, ranking.best.setting, _ties(ranking)
    winner, static = best.row, best.case.comparison.methods.set_index("family").loc["static"]
    if winner["speedup_low"] <= 1 < winner["speedup"]:
        details.insert(0, "Its range reaches below 1, so it may be no gain at all.")
    if all(one.family != "static" for one in (best, *ranking.ties[:_NAMED_TIES])):
        tokens = number_of(fixed_length(best.case.comparison.policies[str(static["policy"])]) or 0, "token")
        details.append(f"The best fixed draft length is {tokens}, at {static['speedup']:.2f}.")
    if winner["edge"]:
        details.append(f"The setting is on the edge of its grid ({winner['edge']}), so a better one may lie beyond.")
    if winner["fidelity"] != "exact":
        details.append(_FIDELITY_WARNINGS[str(winner["fidelity"])])
    runnable = best.case.comparison.sweep.query("role != 'bound'")
    if (surer := surer_row(runnable, runnable.set_index("policy").loc[setting.spec])) is not None:
        details.append(
            f"Its lead rests on passes that the profile has not timed. Whatever they cost, {surer['policy']} gives at "
            f"least {surer['speedup_low']:.2f}."
        )
    return details


def needs_datasets(answers: list[CaseAnswer]) -> bool:
    """Whether some target was run on several data sets, so that a row has to name its own."""
    cases = [answer.best.case for answer in answers]
    return len({(case.model, case.dataset) for case in cases}) > len({case.model for case in cases})


def answers_of(cases: list[Case]) -> list[CaseAnswer]:
    """Return each case's answer. Rivals stand together, the fastest first."""
    answers = []
    for together in rankings(cases):
        own = sorted((ranking_of([case]) for case in together.cases), key=lambda ranking: -ranking.best.speedup.value)
        has_rivals = len(own) > 1 and together.is_ranked
        for ranking in own:
            best, details, standing = ranking.best, _details(ranking), ""
            if has_rivals and best.case is together.best.case:
                standing = "fastest"
            elif has_rivals:
                standing = "tie" if any(tie.case is best.case for tie in together.ties) else ""
                lead = f"{together.best.speedup.value:.2f}, {'within' if standing else 'beyond'} noise"
                details.insert(0, f"On this machine the drafter {together.best.case.drafter} is faster ({lead}).")
            answers.append(CaseAnswer(best, _finding(best, len(own) == 1 or standing == "fastest"), details, standing))
    return answers
