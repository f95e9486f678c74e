"""Read runs from any engine's log or table. A run holds only totals, so it feeds `advise` and profiles.

Each form of log gives its time in its own way. A benchmark gives the mean time per output token (TPOT). Its
inter-token latency (ITL) is not used, because with speculation that is a whole round's time. vLLM's server lines give
the intervals that have the same load at both ends, or else those with no new request. Its `SpecDecoding metrics` lines
alone give the rounds in an interval, which holds only if one request ran without a pause. SGLang's `Decode batch` lines
give a throughput, apart from any whose steps took over three times the usual, and its responses give a latency that
includes the prefill. llama.cpp gives each request's `eval time`. A /metrics page covers all since the server started.
"""

from dataclasses import replace

from simlab.core.columns import Columns, given_roles
from simlab.core.errors import SimlabError, public
from simlab.core.files import PathLike, guarded
from simlab.core.files.guard import status
from simlab.core.records import first_line
from simlab.engines import llamacpp, shell, vllm
from simlab.engines.base import ENGINES, Drafting
from simlab.engines.counters import Page, Scrape, by_start, scrapes
from simlab.engines.others.benchmarks import read_aiperf
from simlab.engines.run import Run
from simlab.engines.sweep_tables import Roles, read_tables, refuse_table
from simlab.engines.sweep_tables.headings import ROLES
from simlab.engines.text import read_once

_PAGE_READERS = {"vllm": vllm.logs.page_run, "llamacpp": llamacpp.logs.page_run}
_FIRST_K = 3  # A first run at this length shows enough to estimate the others.
_FIRST_METHODS = {"mtp": "the model's own MTP head", "draft_model": "a smaller model of its family", "ngram": "n-grams"}


def _with_length(run: Run, k: int | None) -> Run:
    """Return the run with the user's draft length, if the log shows none."""
    if k is None or not run.speculates or run.stated_k or run.position_rates:
        return run
    if run.k > k:
        return run.with_caveat(f"{run.source} drafted {run.drafted / run.rounds:.2f} tokens a round, over --k {k}.")
    return replace(run, stated_k=k)


def _worth(runs: list[Run]) -> tuple[int, bool]:
    return sum(run.speculates and "acceptance" not in run.assumed for run in runs), any(run.speculates for run in runs)


def _logged_runs(path: PathLike, k: int | None, errors: list[SimlabError]) -> list[Run]:
    runs: list[Run] = []
    with read_once(path):
        for engine in ENGINES.values():
            try:
                runs += engine.read_runs(path, k)
            except SimlabError as error:
                errors.append(error)
        if any(run.speculates for run in runs):  # A client's result beside its server's counts is no other run.
            return runs
        try:
            return max(runs, read_aiperf(path, k), key=lambda some: (_worth(some), bool(some)))
        except SimlabError as error:
            errors.append(error)
            return runs


@guarded()
def find_runs(path: PathLike, k: int | None = None, roles: Roles | None = None) -> list[Run]:
    """Return the runs in a log or table, or none for another file. `k` is the draft length, if the log lacks it.

    A table beside logs is taken to summarise them, so whichever has more runs with an acceptance is read.
    """
    first_line(path)
    errors: list[SimlabError] = []
    logged, tabled = _logged_runs(path, k, errors), list[Run]()
    try:
        tabled = read_tables(path, list(ENGINES), k, roles, records=not any(run.speculates for run in logged))
    except SimlabError as error:
        if not logged:
            errors.append(error)
    runs = tabled if _worth(tabled) > _worth(logged) or not logged else logged
    if errors and not any(run.speculates for run in runs):  # The unread part may be what shows speculation.
        raise errors[0]
    return [_with_length(run, k) for run in runs]


@public
@guarded()
def read_runs(path: PathLike, k: int | None = None, columns: Columns | None = None) -> list[Run]:
    """Return the runs in an engine's log or a table, and refuse a file that has none. `columns` is --column."""
    runs = find_runs(path, k, roles := given_roles(columns, ROLES))
    if not runs:
        refuse_table(path, k, roles)
        raise SimlabError(
            f"{path} lacks the counters and timings of a run. simlab reads an engine's server log, benchmark result, "
            "/metrics page or responses, and tables with the columns k, tok_s and acceptance_rate. A table with no k "
            "needs --k. For a per-round log, use `simlab import`; llama-bench's rows serve as a --baseline."
        )
    return runs


def between_pages(logs: list[PathLike | Run], k: int | None) -> list[PathLike | Run]:
    """Return the logs, with the run between them in place of files that each hold one server's /metrics page."""
    paths = [log for log in logs if not isinstance(log, Run)]
    pages: dict[str, list[Scrape]] = {engine: [] for engine in _PAGE_READERS}
    for path in paths if len(paths) > 1 else ():
        with read_once(path):
            for engine, found in pages.items():
                found += some if len(some := scrapes(path, engine)) == 1 else []
    for engine, found in pages.items():
        for start in by_start(found):
            if len(start) > 1 and (run := _PAGE_READERS[engine](Page(start, engine), k)):
                used = [page.path for page in start]
                place = min(map(logs.index, used))
                logs = [*logs[:place], run, *(log for log in logs[place:] if log not in used)]
    return logs


def after_plain(run: Run) -> str:
    """Say what to do next with a run that did not speculate."""
    speed = f", at {1000 / run.token_ms:.4g} tokens a second" if run.token_ms else ""
    lines = [
        f"{run}{speed}. It can be the baseline for a run that speculates. Make one, with the same prompts and load."
    ]
    if engine := ENGINES.get(run.engine):
        settings: dict[str, list[str]] = {}
        for method, words in _FIRST_METHODS.items():
            if engine.name_of((drafting := Drafting(method)).rule):
                settings.setdefault(engine.settings_at(_FIRST_K, drafting), []).append(words)
        lines += [f"\n# To draft with {' or '.join(drafters)}:\n{text}" for text, drafters in settings.items()]
    is_file = status(run.source) is not None  # Otherwise the run is a part of a file.
    baseline = ["--baseline", run.source] if is_file or not run.token_ms else ["--target-ms", f"{run.token_ms:.4g}"]
    return "\n".join(lines) + (
        f"\n\nThen run `simlab advise RUN_LOG {shell.join(baseline)}`. If this run did speculate, its log lacks the "
        "counts: check the server's flags, or give its figures as --k, --tok-s and --acceptance-rate."
    )
