"""Make profiles from other programs' benchmark results.

- llama-bench, as JSON, JSON Lines, CSV or Markdown: The time for a token comes from the generation test (`tg`) nearest
  to 128 tokens, or else from `pp1`. The verify curve comes from the short prompt tests (`pp2`, `pp3` and so on), or
  from a long prompt at small microbatch sizes. Tests at several depths give the cost of context. With no small batches
  the profile is flat, and simlab prints the command that would measure them.
- llama-batched-bench: Its pass over B separate sequences stands in for a pass over B tokens of one sequence, which is
  an approximation.
- `vllm bench serve`, as text or JSON: Repeat `--from-bench` with a plain run at each concurrency. `--draft-bench` takes
  runs of the drafter served alone or, better, speculative runs, from which the cost of a drafted token is fitted. What
  a larger batch adds to that cost is counted as verification. Runs that name several methods give each its own times.
  Where they name none, n-grams are charged the whole of that cost, as they may be what ran. A run at concurrency 1 also
  gives the prefill.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from simlab.core.columns import Columns, check_given, given_roles, notify_readings
from simlab.core.errors import SimlabError, public
from simlab.core.files import PathLike, guarded, plain_name, several
from simlab.core.notes import notify
from simlab.core.quantities import decimal_mark, read_figure, whole_figure
from simlab.core.records import Record, count, field_name, first_line, number, table_lines, table_records
from simlab.drafters.methods import DRAFT_MODEL, drafts_of
from simlab.engines import shell
from simlab.engines.profiling.from_runs import pick_one, profile_from_runs
from simlab.engines.reading import find_runs
from simlab.engines.sweep_tables import Roles, refuse_table
from simlab.engines.sweep_tables.headings import ROLES
from simlab.engines.text import json_objects
from simlab.hardware.profile import Profile, make_profile

SMALL_BATCH = 64  # A pass of up to this many tokens shows what verification costs.
_MEASURED = re.compile(
    r"n_prompt|n_gen|n_depth|test|test_time|t/s|(avg|stddev|samples)_\w+|pp|tg|pl|b|n_kv|(t|s|speed)(_pp|_tg)?(_s|_t/s)?"
)
_RULE = re.compile(r"\|[|: ]*-[-|: ]*")
_FIGURES = re.compile(r"[|\d.,\s]+")
_CSV_HEADER = re.compile(r'(?i)(^|[,;\t])\s*"?(n[_ ]prompt|t/s)\s*"?\s*([,;\t]|$)')
_TEST = re.compile(r"(?:pp ?(\d+))?\+?(?:tg ?(\d+))?(?: ?@ ?d(\d+))?")


@dataclass
class Bench:
    """The times of one model in one configuration. Keys are (context, tokens), and values are milliseconds."""

    config: dict[str, str]
    passes: dict[tuple[int, int], float] = field(default_factory=dict)  # Each times one pass over that many tokens.
    steps: dict[tuple[int, int], float] = field(default_factory=dict)  # Each times one of that many generated tokens.
    batches: dict[tuple[int, int], float] = field(default_factory=dict)  # Each times one step of that many sequences.


def _markdown(path: PathLike) -> Iterator[Record]:
    """Yield the rows under either program's header. Its stderr may come between rows, and other tables after them."""
    names: list[str] = []
    unbroken = False  # Every line since the header has belonged to this table.
    stripped = ((at, line.strip()) for at, line in table_lines(path))
    for (at, line), (_, below) in itertools.pairwise(itertools.chain(stripped, [(0, "")])):
        cells = [cell.strip() for cell in line.strip("|").split("|")] if "|" in line else []
        lowered = [field_name(cell) for cell in cells]
        is_measured = any("±" in cell or (cell and _TEST.fullmatch(cell.lower())) for cell in cells)
        if {"test", "t/s"} <= set(lowered) or {"tg", "b", "t_tg_s"} <= set(lowered):
            names, unbroken = lowered, True
        elif not line.startswith("|") and not (is_measured and len(cells) == len(names)):
            unbroken = False
        elif _RULE.fullmatch(below) and not is_measured:
            names = []  # This is another table's header.
        elif names and line.strip("|-: \t") and (unbroken or is_measured or _FIGURES.fullmatch(line)):
            if len(cells) != len(names):
                raise SimlabError(f"{path}, line {at}: {len(cells)} cells under a header of {len(names)}.")
            yield f"{path}, line {at}", dict(zip(names, cells))


def _rows(path: PathLike) -> list[Record]:
    first_line(path)
    objects = json_objects(path, "build_commit", "n_prompt", "t_tg")  # A cut row may show only the first key.
    rows = [row for row in objects if row[1].keys() & {"n_prompt", "t_tg"}] or list(_markdown(path))
    if not rows and any(_CSV_HEADER.search(line) for _, line in table_lines(path)):
        rows = list(table_records(path, ["n_prompt", "t/s"], among_text=True))
        rows = [row for row in rows if "n_prompt" in row[1] or _TEST.fullmatch(row[1].get("test", "?").lower())]
    for key in ("t/s", "avg_ts", "avg_ns", "t_tg_s"):  # A spreadsheet may have written these in its own way.
        texts = [(where, row, re.split(r"±|\+/?-", row[key])[0]) for where, row in rows if type(row.get(key)) is str]
        mark = decimal_mark([figure for *_, text in texts if (figure := read_figure(text))])
        for where, row, text in texts:
            row[key] = whole_figure(text, key, where).value(mark, key, where)
    return rows


def _positive(value: Any, name: str, where: str) -> float:
    figure = number(value, name, where)
    if not figure:
        raise SimlabError(f"{where}: {name} is 0.")
    return figure


def _measurement(row: dict[str, Any], config: dict[str, str], where: str) -> tuple[str, tuple[int, int], float] | None:
    """Return the name of the Bench's table in which the row belongs, the row's key there, and its time."""
    if "t_tg" in row or "t_tg_s" in row:
        size, steps = count(row.get("pl", row.get("b")), "B", where), _positive(row.get("tg"), "TG", where)
        seconds = _positive(row.get("t_tg", row.get("t_tg_s")), "T_TG", where)
        return "batches", (count(row.get("pp"), "PP", where), size), 1000 * seconds / steps
    if "n_prompt" in row:
        prompt, generated, depth = (count(row.get(key) or 0, key, where) for key in ("n_prompt", "n_gen", "n_depth"))
    elif (match := _TEST.fullmatch(row["test"].lower())) and match[0]:
        prompt, generated, depth = (int(value or 0) for value in match.groups())
    else:
        raise SimlabError(f"{where}: the test '{row['test']}' is none of pp<n>, tg<n> and pp<n> @ d<n>.")
    if bool(prompt) == bool(generated):
        return None
    if "avg_ns" in row:
        total_ms = _positive(row["avg_ns"], "avg_ns", where) / 1e6
    else:
        total_ms = 1000 * (prompt or generated) / _positive(row.get("avg_ts", row.get("t/s")), "t/s", where)
    micro = min((count(config[key], key, where) for key in ("n_ubatch", "n_batch") if key in config), default=0)
    if 0 < micro <= SMALL_BATCH:  # The curve was measured as a long prompt in small passes.
        config.pop("n_ubatch", None)
        config.pop("n_batch", None)
        if prompt > micro:
            return "passes", (depth, micro), total_ms / math.ceil(prompt / micro)
        if generated and micro > 1:
            return None
    return ("passes", (depth, prompt), total_ms) if prompt else ("steps", (depth, generated), total_ms / generated)


@guarded()
def read_benches(path: PathLike) -> list[Bench]:
    """Return a Bench for each configuration. A repeated test counts as another one, so that nothing is averaged."""
    benches: dict[Any, Bench] = {}
    runs: Counter[Any] = Counter()
    for where, row in _rows(path):
        config = {key: str(value).strip() for key, value in row.items() if not _MEASURED.fullmatch(key)}
        if measurement := _measurement(row, config, where):
            table, key, ms = measurement
            runs[(*config.items(), table, key)] += 1
            config["run"] = str(runs[(*config.items(), table, key)])
            getattr(benches.setdefault(tuple(config.items()), Bench(config)), table)[key] = ms
    return list(benches.values())


_WIDEST = 2048

Files = PathLike | Iterable[PathLike]


def _command(bench: Bench) -> str:
    model = shell.join([bench.config.get("model_filename", "MODEL.gguf")])
    return f"llama-bench -m {model} -p 1,2,3,4,5,6,7,8,9,12,17 -n 32 -d 256 -o json"


def _llama_timings(bench: Bench, label: str, token_ms: float | None) -> dict[str, Any]:
    """Return one model's time per token, its curve, the growth of that time with context, and its prefill time."""
    passes = bench.passes or bench.batches

    def per_token(context: int) -> float | None:
        steps = {tokens: ms for (depth, tokens), ms in bench.steps.items() if depth == context}
        return steps[min(steps, key=lambda tokens: abs(tokens - 128))] if steps else passes.get((context, 1))

    contexts = sorted({context for context, _ in (*passes, *bench.steps)})
    timed = {context: ms for context in contexts if (ms := per_token(context))}
    curved = [context for context, tokens in passes if 2 <= tokens <= SMALL_BATCH]
    near = min(curved or timed or contexts)
    token_ms = token_ms or timed.get(near) or next(iter(timed.values()), None)
    if token_ms is None:
        raise SimlabError(
            f"{label} lacks a time per token and a verify curve: it has no tg rows and no small batches. "
            f"Measure them with: {_command(bench)}"
        )
    curve = {n: ms for (depth, n), ms in sorted(passes.items()) if depth == near and 2 <= n <= _WIDEST and curved}
    slope = max(np.polyfit(list(timed), list(timed.values()), 1)[0], 0) if len(timed) > 1 else 0
    longest = max(bench.passes, key=lambda key: key[1], default=(0, 0))
    return {
        "token_ms": token_ms,
        "curve": curve,
        "context": near,
        "slope": float(min(slope, token_ms / max(near, 1) / 2)),
        "prefill": bench.passes[longest] / longest[1] if longest[1] > SMALL_BATCH else 0.0,
    }


def _llama_profile(target: Bench, drafter: Bench | None, labels: list[str], given: dict[str, Any]) -> dict[str, Any]:
    target_times = _llama_timings(target, labels[0], given["target_ms"])
    if not target_times["curve"]:
        notify(
            "flat-profile",
            f"{labels[0]} has no small batches, so the profile is flat. To measure the curve: {_command(target)}",
            labels[0],
        )
    elif not target.passes:
        notify(
            "batched-bench",
            "llama-batched-bench times separate sequences, which only approximates verifying that many tokens of one.",
        )
    configs = [bench.config for bench in (target, drafter) if bench]
    names = [config.get("model_type") or config.get("model", "") for config in configs]
    devices = [target.config.get(key) for key in ("gpu_info", "cpu_info", "backend")]
    fields = {
        "engine": "llamacpp",
        "description": " with ".join(filter(None, names)),
        "device": next(filter(None, devices), ""),
        "target_ms": target_times["token_ms"],
        "verify_ms": target_times["curve"],
        "context_tokens": float(target_times["context"]),
        "verify_context_ms": target_times["slope"],
        "prefill_token_ms": target_times["prefill"],
        "batch": {n: {"target_ms": ms} for n, ms in target_times["curve"].items()} if target.batches else {},
    }
    if drafter:  # llama.cpp's drafter also decodes every batch that the target verifies.
        draft_times = _llama_timings(drafter, labels[1], given["draft_ms"])
        slope = min(draft_times["slope"], draft_times["token_ms"] / max(target_times["context"], 1) / 2)
        fields |= {
            "method": DRAFT_MODEL.name,
            "draft_ms": draft_times["token_ms"],
            "catchup_ms": {1: draft_times["token_ms"]} | draft_times["curve"],
        }
        fields |= {"draft_context_ms": slope, "draft_prefill_token_ms": draft_times["prefill"]}
    return fields


def _read_results(paths: list[Path], roles: Roles) -> list[Any]:
    """Return the benches or the runs in these files."""
    results: list[Any] = []
    for path in paths:
        if not (read := read_benches(path) or find_runs(path, None, roles)):
            refuse_table(path, None, roles)
            raise SimlabError(f"{path} lacks the rows of llama-bench, llama-batched-bench or `vllm bench serve`.")
        results += read
    return results


@public
@guarded()
def profile_from_bench(
    bench: Files,
    draft_bench: Files | None = None,
    *,
    pick: Sequence[str] = (),
    draft_pick: Sequence[str] = (),
    draft_ms: float | None = None,
    target_ms: float | None = None,
    columns: Columns | None = None,
) -> Profile:
    """Return a pair's profile from the results of llama-bench or llama-batched-bench, or from an engine's runs.

    `columns` corrects how a table of runs is read, as in `advise`.
    """
    paths, draft_paths = ([Path(item) for item in several(files)] for files in (bench, draft_bench or ()))
    if not paths:
        raise SimlabError("Give at least one file with the target's benchmark results.")
    labels = [", ".join(map(str, files)) for files in (paths, draft_paths)]
    picks = several(pick), several(draft_pick)
    roles = given_roles(columns, ROLES)
    targets, drafters = _read_results(paths, roles), _read_results(draft_paths, roles)
    readings = [reading for run in targets + drafters if not isinstance(run, Bench) for reading in run.columns]
    check_given(roles, (reading.heading for reading in readings))
    notify_readings(readings)
    if len(set(map(type, targets + drafters))) > 1:
        raise SimlabError("These results are from different programs. Measure the target and the drafter with one.")
    given = {"draft_ms": draft_ms, "target_ms": target_ms}
    if isinstance(targets[0], Bench):
        target, drafter = targets[pick_one([one.config for one in targets], picks[0], labels[0], "--pick")], None
        if drafters:
            drafter = drafters[pick_one([one.config for one in drafters], picks[1], labels[1], "--draft-pick")]
        fields = _llama_profile(target, drafter, labels, given)
    else:
        fields = profile_from_runs(targets, drafters, picks).model_dump()
        if not any(run.speculates for run in targets + drafters):
            notify(
                "flat-profile",
                "Plain runs show no verify curve, so the profile is flat. To measure what drafted tokens cost, run "
                "`vllm bench serve --save-result` against a speculating server, and give that as --draft-bench.",
            )
    fields |= {key: value for key, value in given.items() if value is not None}
    if draft_ms is not None and drafts_of(fields.get("method")) == "copy":
        fields |= {"method": "", "round_overhead_ms": fields.pop("draft_round_ms")}
    if fields.get("draft_ms") is None and not fields.get("drafters"):
        notify(
            "drafter-untimed",
            "No drafter is timed, so the profile serves lookup only. Give --draft-bench or --draft-ms for a model.",
        )
    source = ", ".join(dict.fromkeys(path.name for path in paths + draft_paths))
    return make_profile(fields | {"name": plain_name(paths[0]).stem, "basis": "measured", "source": source}, labels[0])
