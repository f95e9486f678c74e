"""`report`: runs an experiment and writes its folder."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from simlab.core.errors import public
from simlab.core.files import OutputFolder, PathLike, guarded, head, read_text, write_bytes, write_text
from simlab.core.notes import Note, announce
from simlab.core.progress import progress_bar
from simlab.reporting.answers import CaseAnswer, answers_of
from simlab.reporting.cases import run_cases
from simlab.reporting.cells import to_latex
from simlab.reporting.experiment import Experiment, check_code_is_asked_for, experiment_of
from simlab.reporting.figure_files import PDF, PNG, WIDE_PDF, FigurePool, Planned
from simlab.reporting.figures import case_figures, overview_figures
from simlab.reporting.manifest import write_manifest
from simlab.reporting.page import Check, Part, embedded, page_of, sections_of
from simlab.reporting.tables import case_tables, main_table
from simlab.simulation.sweeps.results import write_csv

_QUICK_FIGURES = 40  # No more than these are drawn too soon to need a progress bar.
_ALWAYS = ("index.html", "manifest.json", "tables/main.tex", "tables/main.csv")
_OF_CASES = re.compile(r"\d+-[^/]*/(sweep\.csv|(tables|figures)/[^/]+\.(csv|tex|pdf|png))|inputs/\d+/[^/]+\.parquet")
_OF_FIRST_DEMO = ("sweep.csv", "sweep.png")  # The demo of simlab 0.1.0 wrote only these.
_OF_DEMO = (*_OF_FIRST_DEMO, "measured.csv", "measured.png")


def report_folder(out: PathLike, *, demo: bool = False) -> OutputFolder:
    """Return the report's folder. Those of simlab 0.1.0 do not list their files, so the layout identifies them."""

    @cache
    def holds(name: str, words: str) -> bool:
        return Path(out, name).is_file() and words in read_text(Path(out, name))

    def is_report_file(name: str) -> bool:
        if not Path(out, "manifest.json").is_file() or '"simlab_report"' not in head(Path(out, "manifest.json"), 100):
            return False
        if name == "manifest.json":
            return True
        in_layout = name in _ALWAYS or _OF_CASES.fullmatch(name) is not None
        of_demo = name in _OF_FIRST_DEMO and holds("index.html", "<title>simlab demo</title>")
        return (in_layout or of_demo) and holds("index.html", "Made by simlab")

    return OutputFolder(out, _ALWAYS + _OF_DEMO if demo else _ALWAYS, is_report_file, unlisted=["manifest.json"])


class Written(NamedTuple):
    page: Path
    answers: list[CaseAnswer]
    notes: list[Note]  # The page shows all of these.


def _write_figures(root: Path, parts: list[Part], drawing: FigurePool, full: bool, progress: bool) -> None:
    """Write the figures, and fill in each part's `pictures`. `parts` are in the order in which they were drawn."""
    figures, pictures = [(part, planned) for part in parts for planned in part.figures], []
    with progress_bar("Figures", len(figures), progress and len(figures) > _QUICK_FIGURES) as advance:
        for (part, planned), files in zip(figures, drawing.finished()):
            write_csv(planned.data, root / part.folder / "figures" / f"{planned.name}.csv")
            pictures.append(files[PNG])
            for ending in files.keys() - {PNG}:
                write_bytes(root / part.folder / "figures" / f"{planned.name}{ending}", files[ending])
            advance(1)
    for (part, planned), png, url in zip(figures, pictures, embedded([planned for _, planned in figures], pictures)):
        part.pictures[planned.name] = url
        if full or not url:
            write_bytes(root / part.folder / "figures" / f"{planned.name}{PNG}", png)


def write_report(
    experiment: Experiment,
    folder: OutputFolder,
    progress: bool = False,
    check: Callable[[Path, CaseAnswer], Check] | None = None,
) -> Written:
    """Write the report into `folder`. `check` adds the demo's files to the folder that it is given."""
    full, several = experiment.full, len(experiment.traces) > 1 or len(experiment.hardware or ()) > 1
    with FigurePool((PDF, WIDE_PDF, PNG) if full else (PDF, PNG), full or several) as drawing:
        cases, notes = run_cases(experiment)

        def drawn(figures: Iterable[Planned]) -> list[Planned]:
            return [drawing.add(planned) for planned in figures]

        figures = [drawn(case_figures(case, cases, full)) for case in cases]
        overall, answers = Part("", [main_table(cases)], drawn(overview_figures(cases)), {}), answers_of(cases)
        parts = [Part(f"{case.slug}/", case_tables(case), own, {}) for case, own in zip(cases, figures)]
        with folder.staged(outdated=lambda name: "figures/" in name) as scratch:
            for case in cases:
                write_csv(case.comparison.sweep, scratch / case.slug / "sweep.csv")
            for place, table in ((part.folder, table) for part in (*parts, overall) for table in part.tables):
                write_text(scratch / place / "tables" / f"{table.name}.tex", to_latex(table))
                write_csv(table.data, scratch / place / "tables" / f"{table.name}.csv")
            write_manifest(experiment, cases, scratch, folder.path)
            sections, checked = sections_of(experiment, cases), check and check(scratch, answers[0])
            _write_figures(scratch, [*parts, overall], drawing, full, progress)
            write_text(scratch / "index.html", page_of(experiment, answers, sections, parts, overall, notes, checked))
    notes = [*(note for case in cases for note in case.notes), *notes]
    return Written(folder.path / "index.html", answers, notes)


@guarded()
def report_of(source: Any, out: PathLike, settings: dict[str, Any], run_code: bool, progress: bool) -> Written:
    """Do what `report` does, but return the answers and the notes too."""
    folder = report_folder(out)
    experiment = experiment_of(source, folder.path, settings)
    for entry in experiment.traces:
        check_code_is_asked_for(experiment.settings_of(entry), run_code)
    return write_report(experiment, folder, progress)


@public
def report(source: Any, out: PathLike, *, run_code: bool = False, progress: bool = False, **settings: Any) -> Path:
    """Write a report into the folder `out`, and return its page.

    `source` is one or more traces, an Experiment, a TOML experiment file or a manifest.json. `settings` are an
    experiment's keys, such as `hardware`, `policies` and `seed`, and replace those of a file. A policy's or a drafter's
    Python file that only an experiment's file or a manifest names is refused, unless `run_code` allows it.

    With `full=True`, every usual setting is replayed on a long trace too, and every figure is written in every form.
    """
    written = report_of(source, out, settings, run_code, progress)
    announce(written.notes)
    return written.page
