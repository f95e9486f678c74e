"""Gathers the runs to advise from, out of logs and typed figures."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from simlab.advice.sorting import disagree
from simlab.core.columns import Columns, check_given, given_roles
from simlab.core.errors import SimlabError, one_of
from simlab.core.files import PathLike, guarded, several
from simlab.core.limits import MAX_BATCH_SIZE, MAX_DRAFT_TOKENS, check_range
from simlab.core.notes import Note
from simlab.drafters.base import Drafter
from simlab.drafters.methods import METHODS, named_method
from simlab.drafters.specs import DRAFTERS, parse_drafter
from simlab.engines.figures import run_from_figures
from simlab.engines.profiling.from_bench import read_benches
from simlab.engines.reading import after_plain, between_pages, find_runs, read_runs
from simlab.engines.run import Run
from simlab.engines.sweep_tables import read_tables
from simlab.engines.sweep_tables.headings import ROLES

Logs = PathLike | Run | Iterable[PathLike | Run]
_TYPED = "Your figures"
_SKIPPED_SHARE = 0.2  # N-grams may skip this share of steps. A model with a fixed length skips almost none.


@guarded()
def _read_baseline(log: PathLike | Run, k: int | None, columns: Columns | None) -> list[Run]:
    """Read an engine's plain runs, the generation speed that llama-bench measured, or a table of plain speeds."""
    if isinstance(log, Run):
        return [log]
    if runs := find_runs(log, k, roles := given_roles(columns, ROLES)):
        return runs
    benches = [bench for bench in read_benches(log) if bench.steps]
    if len(benches) > 1:
        raise SimlabError(f"The baseline {log} holds {len(benches)} benchmarks. Keep one, or give --baseline-tok-s.")
    if not benches:
        return read_tables(log, k=0, roles=roles) or read_runs(log, k, columns)  # That says what the file lacks.
    run = Run("llamacpp", str(log), token_ms=benches[0].steps[min(benches[0].steps)])
    return [
        run.with_caveat(f"{log} is llama-bench's, which does not sample. A server's plain step is a little slower.")
    ]


def _by_file(files: list[list[Run]]) -> list[list[Run]]:
    """Make each file a case of its own, if each has its own baseline and their runs are no repeats of each other."""
    if len(files) < 2 or any(all(run.speculates for run in file) for file in files):
        return files
    if not disagree([run for file in files for run in file]):
        return files
    names = [("file", file[0].source.rsplit(", line ", 1)[0]) for file in files]
    return [[replace(run, conditions=(*run.conditions, name)) for run in file] for file, name in zip(files, names)]


@guarded()
def read_logs(logs: Logs, baseline: Logs | None, k: int | None, columns: Columns | None) -> tuple[list[Run], list[Run]]:
    """Return the speculative runs and the plain ones."""
    files = [[log] if isinstance(log, Run) else read_runs(log, k, columns) for log in between_pages(several(logs), k)]
    for file in (file for file in files if not any(run.speculates for run in file)):
        raise SimlabError(after_plain(file[0]))
    baselines = (
        [] if baseline is None else [_read_baseline(log, k, columns) for log in between_pages(several(baseline), k)]
    )
    for file in (file for file in baselines if not any(run.is_timed and not run.speculates for run in file)):
        cause = "It speculated." if file[0].speculates else ""
        if "speculation" in file[0].assumed:
            cause = file[0].caveats[-1]
        raise SimlabError(
            f"The baseline {file[0].source} lacks the timings of a run with no speculation. {cause}".strip()
        )
    headings = (reading.heading for file in files + baselines for run in file for reading in run.columns)
    check_given(given_roles(columns, ROLES), headings)
    files = files if baselines else _by_file(files)
    plain = [run for file in baselines or files for run in file if not run.speculates]
    return [run for file in files for run in file if run.speculates], [run for run in plain if run.is_timed]


@dataclass(frozen=True)
class Given:
    """The options with which a user describes a run: all of its figures, or what its log leaves out."""

    k: int | None = None
    p_min: float | None = None
    concurrency: int | None = None
    method: str | None = None  # This is a method's name or a drafter's spec, or several of them joined by +.
    tok_s: float | None = None
    ms_per_token: float | None = None
    acceptance_rate: float | None = None
    tokens_per_round: float | None = None

    def __post_init__(self) -> None:
        check_range("--k", 1 if self.k is None else self.k, 1, MAX_DRAFT_TOKENS)
        check_range("--concurrency", 1 if self.concurrency is None else self.concurrency, 1, MAX_BATCH_SIZE)
        if self.p_min is not None and not 0 <= self.p_min <= 1:
            raise SimlabError(f"--p-min is a probability in 0..1, but is {self.p_min:g}.")
        if self.acceptance_rate is not None and not 0 <= self.acceptance_rate <= 1:
            raise SimlabError(f"--acceptance-rate lies in 0..1, but is {self.acceptance_rate:g}. Write 70% as 0.7.")
        if self.tok_s is not None and self.ms_per_token is not None:
            raise SimlabError("Give one speed: --tok-s or --ms-per-token.")

    @staticmethod
    def token_ms(option: str, tok_s: float) -> float:
        if not (0 < tok_s < math.inf):
            raise SimlabError(f"{option} must be above 0, but is {tok_s:g}.")
        return 1000 / tok_s

    def _typed_token_ms(self) -> float | None:
        if self.ms_per_token is not None and not (0 < self.ms_per_token < math.inf):
            raise SimlabError(f"--ms-per-token must be above 0, but is {self.ms_per_token:g}.")
        return self.ms_per_token if self.tok_s is None else self.token_ms("--tok-s", self.tok_s)

    def drafters(self) -> dict[str, Drafter | None]:
        """Return each method that is named, with its drafter where that is given with options."""
        drafters: dict[str, Drafter | None] = {}
        for spec in self.method.split("+") if self.method is not None else ():
            name = spec.partition(":")[0].strip().lower()
            if name not in DRAFTERS and (method := named_method(name)):  # It may be an engine's spelling: draft-mtp.
                name = method.name
            if name in DRAFTERS and (":" in spec or name not in METHODS):
                drafter = parse_drafter(spec)
                assert isinstance(drafter, Drafter)
                drafters[drafter.method.name] = drafter
            elif ":" in spec and name in METHODS:
                raise SimlabError(f"The method '{name}' takes no options.")
            else:
                drafters[one_of("method", name, METHODS)] = None
        return drafters

    def _typed_run(self) -> Run:
        if self.acceptance_rate is None and None in (self.k, self.tokens_per_round):
            raise SimlabError(
                "Give a log or a table, or one run's figures, as in "
                "--k 3 --tok-s 63 --acceptance-rate 0.56 --baseline-tok-s 42."
            )
        figures = {"tokens_per_round": self.tokens_per_round, "acceptance_rate": self.acceptance_rate}
        run = run_from_figures(_TYPED, self.k or 1, self._typed_token_ms(), p_min=self.p_min, **figures)  # type: ignore[arg-type]
        if self.k is None and run.token_ms:
            return run.with_caveat("Your run is taken to have drafted one token a round. If it drafted more, give --k.")
        return run

    def _completed(self, run: Run, names: list[str], notes: list[Note]) -> Run:
        changes: dict[str, Any] = {"concurrency": run.concurrency or self.concurrency}
        if run.p_min is None:
            changes["p_min"] = self.p_min
        if names and not (run.stacked and run.method in names):
            # Of a stack, the counts are taken as those of the drafter with a model, which drafts most rounds.
            changes["method"] = next((name for name in names if METHODS[name].cost.passes), names[-1])
        elif not names and run.method is None and run.is_static and run.undrafted_steps > _SKIPPED_SHARE * run.steps:
            changes["method"] = "ngram"
            text = f"Many steps of {run.source} had no draft, so its drafter is taken as n-grams. See --method."
            notes.append(Note("ngrams-assumed", text, run.source))
        for option, said, logged in (
            ("--method", changes.get("method"), run.method),
            ("--p-min", self.p_min, run.p_min),
            ("--concurrency", self.concurrency, run.concurrency),
        ):
            if said is not None and logged is not None and said != logged:
                kept = said if option == "--method" else logged
                text = f"{run.source} ran with {logged}, but {option} says {said}. The advice is for {kept}."
                notes.append(Note("log-disagrees", text, run.source))
        return replace(run, **changes)

    def applied_to(self, runs: list[Run]) -> tuple[list[Run], list[Note]]:
        """Return the runs to advise from, and notes on where the user and a log disagree."""
        if not runs:
            runs = [self._typed_run()]
        elif self.acceptance_rate is not None or self.tokens_per_round is not None:
            raise SimlabError(f"{runs[0].source} gives the acceptance. Leave out the log, or the acceptance option.")
        elif token_ms := self._typed_token_ms():
            if len(runs) > 1:
                raise SimlabError(f"A typed speed is one run's, but these logs hold {len(runs)}. Use a table.")
            runs = [replace(runs[0], token_ms=token_ms, speedup=None)]
        names, notes = list(self.drafters()), list[Note]()
        rivals = len({run.method for run in runs} - {None}) > 1  # One name for them all would pool these runs.
        return [self._completed(run, [] if rivals and run.method else names, notes) for run in runs], notes
