"""The report's tables."""

from typing import Any

import pandas as pd

from simlab.core.notes import Note
from simlab.policies.fields import value_text
from simlab.reporting.answers import Ranking, ranking_of, rankings
from simlab.reporting.cases import Case
from simlab.reporting.cells import Cell, Table, interval, number, with_interval
from simlab.simulation.sweeps.results import swept_parameters

MARKS = {"exact": "", "bounded": "\N{DAGGER}", "estimated": "\N{DOUBLE DAGGER}"}
_BEATS, _TIES, _EDGE = "*", "\N{ALMOST EQUAL TO}", "\N{SECTION SIGN}"
_MEANINGS = {
    _TIES: "The fastest policy, and those within noise of it.",
    _BEATS: "Beats its drafter's best static length beyond noise.",
    _EDGE: "The best setting is on the edge of its grid.",
    MARKS["bounded"]: "Bounded: some drafts ran past the recording.",
    MARKS["estimated"]: "Estimated: a model filled in what was not recorded or timed.",
}
_HELP = {
    "Target": "The large model, and the machine whose timings price the rounds.",
    "Policy": "A rule for when to stop drafting. The oracle sees the future, so it is a bound and cannot run.",
    "Best setting": "The values that are fastest on all the prompts. Any that are left out have their defaults.",
    "Settings": "How many settings the policy was tuned over. With 1, it was not tuned.",
    "Speedup": "Pooled: the time of all the prompts with no speculation, over their time with it.",
    "95% interval": "How far the figure before it might move with other prompts of the same kind.",
    "Range": "Where the true speedup should lie, given other prompts, noisy times and passes that nobody timed.",
    "Mean": "The mean of the prompts' own speedups, which papers quote. A short output counts as much as a long one.",
    "Over static": "The gain over the best fixed draft length, on the same prompts.",
    "Headroom": "The share that the policy takes of the oracle's lead over the best fixed draft length.",
    "Tokens per round": "The tokens that one pass of the target yields, at the best setting.",
}
_FULL_ENOUGH = 0.9
_HELD_OUT = "Each policy's setting is chosen on four fifths of the prompts and scored on the fifth, in turn."
_ONE_PROMPT = "With one prompt, nothing is held out: a setting is chosen on the prompt that scores it."


def _how_scored(cases: list[Case]) -> str:
    single = [case.comparison.resampler.prompts < 2 for case in cases]
    if all(single):
        return _ONE_PROMPT
    return f"{_HELD_OUT} {_ONE_PROMPT}" if any(single) else _HELD_OUT


def _policy_name(family: str) -> str:
    return "oracle (bound)" if family == "oracle" else family


def _mark(case: Case, fidelity: str) -> str:
    profile, size = case.comparison.profile, case.comparison.options.batch_size
    is_timed = profile.basis != "estimated" and profile.smallest_batch <= size <= max(profile.batch, default=1)
    return MARKS[fidelity if is_timed else "estimated"]


def _standing(case: Case, row: Any, ranking: Ranking) -> tuple[str, bool]:
    """Return a policy's marks against its rivals, and whether it is bold."""
    leads = ranking.is_ranked and any(
        one.case is case and one.family == row.family for one in (ranking.best, *ranking.ties)
    )
    marks = (_BEATS if row.beats_static else "") + (_TIES if leads and ranking.ties else "")
    return marks, leads and ranking.is_clear


def _ranked_methods(case: Case, ranking: Ranking) -> pd.DataFrame:
    """Return the case's policies, marked against all the ranking's. Drafters at one shared cost have no best."""
    rows, is_ranked = case.comparison.methods, ranking.is_ranked
    marked = {"is_best": [ranking.best], "ties_best": ranking.ties}
    families = {name: [one.family for one in own if one.case is case and is_ranked] for name, own in marked.items()}
    return rows.assign(**{name: rows["family"].isin(own) for name, own in families.items()})


def _notes(cases: list[Case]) -> list[Note]:
    """Return the cases' caveats. One that does not hold for all of them says for which it does."""
    holders: dict[Note, list[str]] = {note: [] for case in cases for note in case.voiding}
    for case in cases:
        caveats = [note for note in case.comparison.notes if note.severity != "info"]
        for note in dict.fromkeys([*case.voiding, *caveats]):
            holders.setdefault(note, []).append(case.title)
    profiles = {case.comparison.profile.name for case in cases}
    return [
        note if len(titles) == len(cases) or note.subject in profiles else note.applying_to(" and ".join(titles))
        for note, titles in holders.items()
    ]


def _finished(table: Table, cases: list[Case], marks: set[str]) -> Table:
    """Add to the table its caveats, and a key to the `marks` that it uses."""
    key = [f"{mark} {meaning}" for mark, meaning in _MEANINGS.items() if mark in marks]
    if any(cell.bold for row in table.rows for cell in row):
        key.insert(0, "Bold: faster than every other policy, beyond noise.")
    table.key = " ".join(key)
    table.notes = _notes(cases)
    table.help = {text: _HELP[text] for text in table.head if text in _HELP} | table.help
    return table


def main_table(cases: list[Case]) -> Table:
    """Tabulate each policy by data set and target.

    Data sets stand side by side if that leaves few cells empty. Otherwise each has its own part of the table.
    """
    several, parts, marks = len({case.drafter for case in cases}) > 1, [], set()
    places = {(ranking.target, ranking.dataset): ranking for ranking in rankings(cases)}
    cells: dict[str, dict[str, dict[str, list[Cell]]]] = {}  # The keys are the target, the policy and the data set.
    for case in cases:
        rows, names = _ranked_methods(case, places[case.target, case.dataset]), []
        for row in rows.itertuples():
            names.append(f"{_policy_name(row.family)}, {case.drafter}" if several else _policy_name(row.family))
            standing, bold = _standing(case, row, places[case.target, case.dataset])
            mark, edge = _mark(case, row.fidelity) + standing, _EDGE if row.edge else ""
            speedup = number(row.speedup, ".2f", mark)._replace(bold=bold)
            cells.setdefault(case.target, {}).setdefault(names[-1], {})[case.dataset] = [
                with_interval(speedup, row.speedup_ci_low, row.speedup_ci_high, ".2f"),
                number(row.tokens_per_round, ".2f"),
                number(row.settings, ",", edge),
            ]
            marks |= {*mark, edge}
        labels = {"target": case.target, "method": names, "dataset": case.dataset, "drafter": case.drafter}
        labels |= {"trace": case.comparison.trace.name, "hardware": case.comparison.profile.name}
        # A program may read the file by position, so the order of the columns is fixed.
        parts.append(
            pd.concat([rows.loc[:, :"headroom_share"].assign(**labels), rows.loc[:, "speedup_ci_low":]], axis=1)
        )
    datasets, body, rules = list(dict.fromkeys(case.dataset for case in cases)), list[list[Cell]](), []
    filled = [len(by_dataset) / len(datasets) for policies in cells.values() for by_dataset in policies.values()]
    if sum(filled) < _FULL_ENOUGH * len(filled):
        datasets, cells = (
            ["Speedup"],
            {
                f"{target}; {name}": {policy: {"Speedup": own[name]} for policy, own in policies.items() if name in own}
                for target, policies in cells.items()
                for name in datasets
            },
        )
    for target, policies in cells.items():
        rules += [len(body)] if policies else []
        for policy, by_dataset in policies.items():
            figures = (cell for name in datasets for cell in by_dataset.get(name, [Cell("n/a")] * 3))
            body.append([Cell(target), Cell(policy), *figures])
    head = ["Target", "Policy", *(text for name in datasets for text in (name, "Tokens per round", "Settings"))]
    caption = (
        "Pooled speedup over plain decoding on each data set, with its 95% interval. Settings counts those that a "
        f"policy was tuned over. {_how_scored(cases)}"
    )
    table = Table("main", caption, head, body, pd.concat(parts, ignore_index=True), 2, tuple(rules[1:]), True)
    table.help = dict.fromkeys(datasets, f"{_HELP['Speedup']} Its 95% interval is in brackets.")
    return _finished(table, cases, marks)


def _setting_text(case: Case, spec: str, swept: list[str]) -> str:
    """List the values that were tuned or are not the default, or all of them if the policy has one setting."""
    setting = case.comparison.policies[spec]
    texts = {name: value_text(value) for name, value in setting.values.items()}
    defaults = {name: value_text(field.type(field.default)) for name, field in setting.parameters().items()}
    return ", ".join(
        f"{key}={text}" for key, text in texts.items() if not swept or key in swept or text != defaults[key]
    )


def methods_table(case: Case) -> Table:
    data, rows, marks = case.comparison.methods, [], set()
    ranking, swept = ranking_of([case]), swept_parameters(case.comparison.sweep)
    for row in data.itertuples():
        mark, (standing, bold) = _mark(case, row.fidelity), _standing(case, row, ranking)
        edge = _EDGE if row.edge else ""
        marks |= {mark, *standing, edge}
        gain = number(row.over_static - 1, "+.1%"), interval(row.over_static_low - 1, row.over_static_high - 1, "+.1%")
        rows.append(
            [
                Cell(f"{_policy_name(row.family)} {standing}".strip(), bold=bold),
                Cell(_setting_text(case, row.policy, swept[row.family]) + edge),
                number(row.speedup, ".2f", mark),
                interval(row.speedup_ci_low, row.speedup_ci_high, ".2f"),
                interval(row.speedup_low, row.speedup_high, ".2f"),
                number(row.mean_speedup, ".2f", mark),
                *([Cell("n/a")] * 2 if row.role == "static" else gain),
                number(row.headroom_share, ".0%"),
                number(row.tokens_per_round, ".2f"),
                number(row.settings, ","),
            ]
        )
    head = ["Policy", "Best setting", "Speedup", "95% interval", "Range", "Mean", "Over static", "95% interval"]
    head += ["Headroom", "Tokens per round", "Settings"]
    caption = (
        f"{case.title}. {_how_scored([case])} The setting shown is the best on all prompts. Speedup is pooled, and "
        "Mean is over requests. Range also allows for the profile's times. Headroom is the "
        "share of the oracle's lead over static."
    )
    table = _finished(Table("methods", caption, head, rows, data, 2), [case], marks)
    if edges := [f"{row.family}, {row.edge}" for row in data.itertuples() if row.edge]:
        table.help["Best setting"] += f" On the edge of its grid: {'; '.join(edges)}."
    return table


def pairs_table(case: Case) -> Table:
    """Tabulate each policy against the fastest. The table's data has every pair."""
    comparison, rows = case.comparison, []
    best, fidelities = comparison.best, comparison.methods.set_index("family")["fidelity"]
    leads = comparison.pairs[(comparison.pairs["family"] == best) & (comparison.pairs["other"] != "oracle")]
    marks = {name: _mark(case, fidelities[name]) or _mark(case, fidelities[best]) for name in leads["other"]}
    for row in leads.sort_values("ratio", kind="stable").itertuples():
        lead = number(row.ratio - 1, "+.1%", marks[row.other])
        beyond = Cell("yes" if row.beats else "no", float(row.beats))
        rows.append([Cell(row.other), lead, interval(row.ratio_ci_low - 1, row.ratio_ci_high - 1, "+.1%"), beyond])
    caption = (
        f"{case.title}: the lead of the fastest policy, {best}, over each other one, paired by prompt. An interval is "
        f"for its own pair. A lead is beyond noise if it holds once all {len(rows)} comparisons are allowed for."
    )
    table = Table("pairs", caption, ["Policy", "Lead", "95% interval", "Beyond noise"], rows, comparison.pairs)
    table.help = {
        "Lead": f"How much faster {best} is than this policy, on the same held-out prompts.",
        "Beyond noise": "Whether the lead holds with all comparisons allowed for, and against a setting in hindsight.",
    }
    return _finished(table, [case], set(marks.values()))


def group_tables(case: Case) -> list[Table]:
    data = case.comparison.groups
    sizes, tables = data.groupby("group", sort=False)["requests"].first(), []
    marks = {_mark(case, fidelity) for fidelity in data["fidelity"]}
    for column, name, meaning in (
        ("speedup", "groups_pooled", "Pooled speedup by group: the time with no speculation over the time with it"),
        ("mean_speedup", "groups_mean", "Mean speedup by group: the mean of the requests' own"),
    ):
        wanted = [column, f"{column}_ci_low", f"{column}_ci_high", "fidelity"]
        rows = [
            [
                Cell(_policy_name(str(family))),
                *(
                    with_interval(number(value, ".2f", _mark(case, fidelity)), low, high, ".2f")
                    for value, low, high, fidelity in by_group[wanted].itertuples(index=False)
                ),
            ]
            for family, by_group in data.groupby("family", sort=False)
        ]
        head = ["Policy", *(f"{group} ({size})" for group, size in sizes.items())]
        caption = f"{meaning}, with a 95% interval. A heading counts the requests."
        tables.append(_finished(Table(name, caption, head, rows, data), [case], marks))
    return tables if len(sizes) > 1 else []


def case_tables(case: Case) -> list[Table]:
    has_rivals = case.comparison.methods["role"].ne("bound").sum() > 1
    return [methods_table(case), *([pairs_table(case)] if has_rivals else []), *group_tables(case)]
