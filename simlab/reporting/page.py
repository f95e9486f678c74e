"""A report's one page. It holds all that it shows, so that it works offline."""

from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

from simlab import __version__
from simlab.core.notes import Note
from simlab.reporting.answers import CaseAnswer, explained_policies, needs_datasets
from simlab.reporting.cases import Case
from simlab.reporting.cells import CODE, Table
from simlab.reporting.diagnostics import job_of
from simlab.reporting.experiment import Experiment
from simlab.reporting.explorer import explorer_data
from simlab.reporting.figure_files import Planned, data_url
from simlab.reporting.viewer import viewer_data

# These budgets keep the whole page under 10 MB, however long the trace. The cases share them.
_VIEWER_BYTES = 2_000_000
_EXPLORER_BYTES = 2_000_000
_PICTURE_BYTES = 4_500_000


class Part(NamedTuple):
    """The tables and figures of one case, or of all the cases together."""

    folder: str  # This lies within the report's folder, and ends in a slash unless it is empty.
    tables: list[Table]
    figures: list[Planned]
    pictures: dict[str, str]  # These are the figures' data URLs, by name. One that is empty lies beside the page.


class Check(NamedTuple):
    """Predictions beside measurements, which follow the answer on the demo's page."""

    finding: str  # It relates them to that answer.
    table: Table
    picture: str  # This is a data URL.
    notes: list[str]


class Section(NamedTuple):
    """What a case's explorer and viewer work from. The cases of one trace share an explorer."""

    case: Case
    explorer: dict[str, Any] | None
    explorer_number: int
    profile: int  # This is the case's place in the explorer's list of profiles.
    viewer: dict[str, Any]
    policies: dict[str, dict[str, Any]]


def sections_of(experiment: Experiment, cases: list[Case]) -> list[Section]:
    sections: list[Section] = []
    for number, entry in enumerate(experiment.traces, 1):
        members = [case for case in cases if case.entry is entry]
        given = experiment.settings_of(entry).get("policies", [])
        budget_bytes = _EXPLORER_BYTES // len(experiment.traces)
        explorer = explorer_data(members, given, len(sections) + 1, budget_bytes, experiment.full)
        explorer = explorer and explorer | {"runs_code": experiment.runs_code}
        for place, case in enumerate(members):
            viewer = viewer_data(case.comparison, job_of(case.comparison), _VIEWER_BYTES // len(cases))
            sections.append(Section(case, explorer, number, place, viewer, explained_policies([case])))
    return sections


def embedded(figures: list[Planned], pictures: list[bytes]) -> list[str]:
    """Return each picture's data URL, or nothing if it does not fit in the page. The leading figures go in first."""
    urls, size = [data_url(png) for png in pictures], 0
    for place in sorted(range(len(urls)), key=lambda place: not figures[place].lead):
        if (size := size + len(urls[place])) > _PICTURE_BYTES:
            urls[place] = ""
    return urls


def _prose(text: str) -> Markup:
    """Set a note, in which backticks mark code. helpers.js does the same."""
    return Markup("").join(
        Markup("<code>%s</code>") % part if at % 2 else escape(part) for at, part in enumerate(CODE.split(text))
    )


def page_of(
    experiment: Experiment,
    answers: list[CaseAnswer],
    sections: list[Section],
    parts: list[Part],
    overall: Part,
    notes: list[Note],
    check: Check | None,
) -> str:
    """Render the page. `parts` has one part for each of the `sections`."""
    cases = [section.case for section in sections]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("simlab.reporting"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["prose"] = _prose
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("index.html").render(
        experiment=experiment,
        answers=answers,
        has_datasets=needs_datasets(answers),
        answer_of={answer.best.case.slug: answer for answer in answers},
        number_of={case.slug: number for number, case in enumerate(cases, 1)},
        overall=overall,
        policies=explained_policies(cases),
        sections=sections,
        parts=parts,
        notes=notes,
        check=check,
        version=__version__,
    )
