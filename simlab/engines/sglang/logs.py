"""Read SGLang's `bench_serving` results, 'Decode batch' lines, responses, and the gauges of its /metrics page."""

import bisect
import json
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike
from simlab.core.records import count, number
from simlab.drafters.methods import method_name
from simlab.engines.bench_serve import Result, read_results
from simlab.engines.counters import metric_samples
from simlab.engines.figures import run_from_length
from simlab.engines.run import LoggedTree, Run
from simlab.engines.text import NUMBER, Line, json_objects, launches, log_lines, nested_objects, stated, stated_count

_MARKS = ("speculative", "server_args", "sglang")
_START = re.compile(r"server_args ?=|sglang\.launch_server -")
_SINGLE_SETTING = re.compile(r"speculative[-_](?:algorithm|num[-_]steps|num[-_]draft[-_]tokens|eagle[-_]topk)\W{1,4}\w")
_TREE = "This run drafted trees. Its figures hold for its own top-k, so keep that; a chain would accept less."
_ADAPTIVE = "This run had --speculative-adaptive, so its length varied. Its figures hold for no single length."

_RESPONSE_KEYS = ("spec_verify_ct", "e2e_latency")
# The name of each count differs between versions.
_ACCEPTED = ("spec_num_correct_drafts", "spec_accepted_drafts", "spec_accept_token_num")
_DRAFTED = ("spec_num_proposed_drafts", "spec_proposed_drafts", "spec_draft_token_num")
_HISTOGRAMS = ("spec_correct_drafts_histogram", "spec_accept_histogram")

_STEPS_PER_LINE = 40  # This is the default of --decode-log-interval. It only scales the counts.
_PAUSE_FACTOR = 3  # A line whose steps took this many times the usual time includes a pause.
_LONGEST_USUAL_CHAIN = 6
_SETTING_LINES = 50  # This many lines with single settings are read above a result.
_FIELDS = {  # A word before a name makes it another name. Looking for the name first is far quicker.
    name: re.compile(rf"{re.escape(name)}(?<![a-z] {re.escape(name)}): ?{NUMBER}")
    for name in ("#running-req", "accept len", "accept rate", "gen throughput (token/s)")
}
_GAUGES = ("num_running_reqs", "spec_accept_length", "spec_accept_rate", "gen_throughput")


@dataclass(frozen=True)
class _SglangSettings:
    """The speculative settings that SGLang's log or command line states."""

    method: str | None = None
    drafter_model: str | None = None
    k: int | None = None
    tree: LoggedTree | None = None
    adaptive: bool = False

    def applied(self, run: Run) -> Run:
        run = replace(run, method=self.method, drafter_model=self.drafter_model, tree=self.tree)
        run = run.with_caveat(_TREE) if self.tree else run
        return run.with_caveat(_ADAPTIVE) if self.adaptive else run


def named_drafter(algorithm: str | None, model: str | None, target: str | None) -> tuple[str | None, str | None]:
    """Return the method and the model of a drafter as SGLang shows it. `model` is None if that is not shown.

    SGLang runs NEXTN under the name EAGLE, so EAGLE with no weights of its own is the target's MTP layer.
    """
    method = algorithm and method_name(algorithm)
    if model is not None and model in ("", "None", "null", target):
        return "mtp" if method == "eagle" else method, None
    return method, model


def _parse_settings(text: str) -> _SglangSettings:
    algorithm = stated(text, "speculative_algo(?:rithm)?")
    if algorithm and algorithm.lower() in ("none", "null"):
        return _SglangSettings()
    path = stated(text, "speculative_draft(?:_model)?(?:_path)?")
    method, model = named_drafter(algorithm, path, stated(text, "model_path"))
    steps, topk, tokens = (
        stated_count(text, f"speculative_{name}") for name in ("num_steps", "eagle_topk", "num_draft_tokens")
    )
    adaptive = bool(re.search(r"--speculative-adaptive(?!\S)|speculative_adaptive\W+true", text, re.IGNORECASE))
    if steps and topk and topk > 1 and method != "ngram":
        return _SglangSettings(method, model, steps, LoggedTree(steps, topk, tokens or steps * topk + 1))
    # A chain verifies steps + 1 tokens whatever was asked for. One-pass and n-gram drafters go by the tokens.
    by_steps = steps and (steps > 1 or not tokens) and method not in ("ngram", "dflash", "dspark")
    return _SglangSettings(method, model, steps if by_steps else tokens and tokens - 1, adaptive=adaptive)


def _is_start(line: Line) -> bool:
    return bool(_START.search(line.text)) or launches(line.text, "sglang serve")


def _states_settings(line: Line) -> bool:
    if not any(map(line.text.__contains__, _MARKS)):
        return False
    return _is_start(line) or bool(_SINGLE_SETTING.search(line.text))


def _setting_lines(path: PathLike) -> list[Line]:
    return list(filter(_states_settings, log_lines(path, *_MARKS)))


def _settings_of(lines: list[Line]) -> _SglangSettings:
    """Return the settings of the last start-up line, or else of the single settings, of which the latest count."""
    whole = [line for line in lines if _is_start(line)]
    return _parse_settings(" ".join(line.raw for line in reversed(whole[-1:] or lines)))


class _Response(NamedTuple):
    rounds: int
    accepted: int
    drafted: int | None
    histogram: list[int]  # Entry i counts the rounds that accepted i tokens.
    tokens: int | None
    seconds: float | None


def _is_timed(info: dict[str, Any]) -> bool:
    return bool(info.get("e2e_latency") and info.get("completion_tokens"))


def _response(info: dict[str, Any], where: str) -> _Response:
    def counted(*names: str) -> int | None:
        return next((count(info[name], name, where) for name in names if info.get(name) is not None), None)

    rounds, accepted, tokens = counted("spec_verify_ct") or 0, counted(*_ACCEPTED), counted("completion_tokens")
    if accepted is None and rounds:
        if tokens is None:
            raise SimlabError(f"{where}: the response has spec_verify_ct, but lacks completion_tokens.")
        accepted = max(tokens - 1 - rounds, 0)  # The first token comes from the prefill.
    listed: list[Any] = next((info[name] for name in _HISTOGRAMS if isinstance(info.get(name), list)), [])
    histogram = [count(value, "the histogram", where) for value in listed]
    seconds = number(info["e2e_latency"], "e2e_latency", where) if _is_timed(info) else None
    return _Response(rounds, accepted or 0, counted(*_DRAFTED), histogram, tokens, seconds)


def _position_rates(responses: list[_Response], k: int) -> tuple[float, ...]:
    """Return the rate at each position, or none if the histograms, which omit final zeros, do not fit the counts."""
    ended_at = np.zeros(k + 1)
    for response in responses:
        if len(response.histogram) > k + 1 or sum(response.histogram) != response.rounds:
            return ()
        ended_at[: len(response.histogram)] += response.histogram
    if ended_at @ np.arange(k + 1) != sum(response.accepted for response in responses):
        return ()
    return tuple((ended_at[::-1].cumsum()[::-1][1:] / ended_at.sum()).tolist())


def _response_run(responses: list[_Response], source: str, settings: _SglangSettings, k: int | None) -> Run:
    """Sum the responses. Each round drafted `k` tokens: 0 for plain decoding, or None if the responses do not say."""
    timed = [response for response in responses if response.seconds and response.tokens]
    run = Run("sglang", source, requests=len(responses))
    if len(timed) == len(responses):
        token_ms = (
            1000 * sum(response.seconds or 0 for response in timed) / sum(response.tokens or 0 for response in timed)
        )
        run = replace(run, token_ms=token_ms).with_caveat(
            f"The time in {source} is end to end, so it holds the prefill. With long prompts, that understates a "
            "speedup: give the server's 'Decode batch' lines instead."
        )
    rounds, accepted = sum(response.rounds for response in responses), sum(response.accepted for response in responses)
    if k == 0:
        return run
    if k is None:
        return settings.applied(run_from_length(run, 1 + accepted / rounds, None))
    k = settings.tree.steps if settings.tree else k
    run = replace(run, rounds=rounds, drafted=rounds * k, accepted=accepted, stated_k=k)
    return settings.applied(replace(run, position_rates=_position_rates(responses, k)))


def read_responses(path: PathLike, k: int | None) -> list[Run]:
    """Return a run for each draft length in saved responses. Responses with no counts make a plain run."""
    if not any(log_lines(path, *_RESPONSE_KEYS)):
        return []
    settings = _settings_of(_setting_lines(path))
    by_id: dict[object, _Response] = {}
    damaged: list[SimlabError] = []
    for where, fields in json_objects(path, *_RESPONSE_KEYS, on_damage=damaged.append):
        # Each chunk of a stream has its request's counts so far, so the last chunk replaces the others.
        for info in nested_objects(fields, lambda inner: "spec_verify_ct" in inner or _is_timed(inner)):
            by_id[str(info["id"]) if info.get("id") else len(by_id)] = _response(info, where)
    by_length: dict[int | None, list[_Response]] = {}
    for response in by_id.values():
        if response.rounds:
            length = round(response.drafted / response.rounds) if response.drafted else settings.k or k
            by_length.setdefault(length, []).append(response)
        elif (response.tokens or 0) > 1:  # A single token needs no round, even from a server that speculates.
            by_length.setdefault(0, []).append(response)
    runs = [_response_run(responses, str(path), settings, length) for length, responses in by_length.items()]
    return [run.with_caveat(f"Left out: {damaged[0]}") if damaged else run for run in runs]


def _fitting_lengths(rows: np.ndarray, old_only: bool) -> list[int]:
    """Return each k that fits all the rounded rates: len / (k + 1) in older versions, (len - 1) / k in newer ones."""
    length, rate = rows[~np.isnan(rows[:, 2]), 1:3].T

    def fits(tokens: np.ndarray, divisor: int) -> bool:
        return bool(np.all(np.abs(tokens / divisor - rate) <= 0.00501 + 0.005 / divisor))

    candidates = range(1, 129) if len(rate) else ()
    return [k for k in candidates if fits(length, k + 1) or (not old_only and fits(length - 1, k))]


def _speculative_run(rows: np.ndarray, source: str, settings: _SglangSettings, k: int | None, old_only: bool) -> Run:
    fits = _fitting_lengths(rows, old_only)
    if settings.k and not (settings.tree or settings.adaptive) and len(fits) == 1 and settings.k != fits[0]:
        settings = replace(settings, k=None)  # The rates show that this length belongs to another run.
    k = settings.k or k
    if k is None and len(fits) != 1:
        cause = f"fit k = {' or '.join(map(str, fits[:4]))}" if fits else "fit no single draft length"
        cause = "have no accept rate" if np.isnan(rows[:, 2]).all() else cause
        raise SimlabError(
            f"{source} lacks the draft length: its lines {cause}. Give --k, the --speculative-num-steps, or keep the "
            "log's server_args line."
        )
    rounds, accepted = _STEPS_PER_LINE * rows[:, 0].sum(), _STEPS_PER_LINE * rows[:, 0] @ (rows[:, 1] - 1)
    length = k or fits[0]
    run = settings.applied(
        Run("sglang", source, float(rounds), float(rounds * length), float(accepted), stated_k=length)
    )
    if settings.k is None and fits and (fits[0] > length or (k is None and length > _LONGEST_USUAL_CHAIN)):
        return run.with_caveat(
            f"The rates in {source} show {fits[0]} tokens drafted a round, which may have been a tree's. The log's "
            "server_args line would tell, and give its shape."
        )
    return run


def _timed(run: Run, rows: np.ndarray) -> Run:
    """Time the run by the lines at the commonest load. A line after a pause spreads its tokens over the pause."""
    load = Counter(rows[:, 0].astype(int).tolist()).most_common(1)[0][0]
    timed = rows[(rows[:, 0] == load) & (rows[:, 3] > 0)]
    run, step_ms = replace(run, concurrency=load), 1000 * load / timed[:, 3] * np.nan_to_num(timed[:, 1], nan=1)
    if not len(timed):
        return run
    if len(timed) == 1:
        run = run.with_caveat(
            f"The time in {run.source} rests on one reading, which is too slow if it follows a pause."
        )
    usual_ms = np.percentile(step_ms, 25, method="lower")
    return run.with_step_ms(float(np.median(step_ms[step_ms <= _PAUSE_FACTOR * usual_ms])))


def _runs(
    readings: list[list[float]], source: str, setting_lines: list[Line], k: int | None, old_only: bool
) -> list[Run]:
    """Return the runs in readings of [load, accept length, rate, throughput]. Those with no length make a plain run."""
    rows = np.array([row for row in readings if row[0] >= 1]).reshape(-1, 4)
    is_plain, settings = np.isnan(rows[:, 1]), _settings_of(setting_lines)
    plain, drafting = rows[is_plain & (rows[:, 3] > 0)], rows[~is_plain]
    if len(plain) and not len(drafting) and settings.method and any(map(_is_start, setting_lines)):
        raise SimlabError(
            f"{source}: the server was started to speculate, but its lines have no 'accept len'. It serves neither "
            "as a run nor as a baseline."
        )
    runs = [_timed(_speculative_run(drafting, source, settings, k, old_only), drafting)] if len(drafting) else []
    return runs + ([_timed(Run("sglang", source), plain)] if len(plain) else [])


def read_server(path: PathLike, k: int | None) -> list[Run]:
    """Return a run for each start of the server."""
    sessions: list[tuple[int, list[Line], list[list[float]]]] = [(1, [], [])]
    old_only = False
    for line in log_lines(path, "#running-req", *_MARKS):
        if _states_settings(line):
            # A single setting after a start-up line is a remark, and does not mark a new start.
            if sessions[-1][2] and (_is_start(line) or not any(map(_is_start, sessions[-1][1]))):
                sessions.append((line.at, [], []))
            sessions[-1][1].append(line)
        elif "#running-req" in line.text and ("decode batch" in line.text or "accept len" in line.text):
            where, old_only = f"{path}, line {line.at}", old_only or "decode batch." in line.text
            text = line.text.replace("decode batch #", "decode batch, #")
            matches = {name: pattern.search(text) for name, pattern in _FIELDS.items()}
            row = [number(match[1], name, where) if match else math.nan for name, match in matches.items()]
            if row[1] < 1:
                raise SimlabError(f"{where}: impossible counts: a round emits at least one token.")
            sessions[-1][2].append(row)
    used = [session for session in sessions if session[2]]
    return [
        run
        for at, setting_lines, rows in used
        for run in _runs(rows, str(path) if len(used) == 1 else f"{path}, line {at}", setting_lines, k, old_only)
    ]


def _bench_run(result: Result, above: _SglangSettings, k: int | None) -> Run:
    info = result.fields.get("server_info")
    settings = _parse_settings(json.dumps(info, default=str)) if isinstance(info, dict) else above
    if length := result.number("accept_length"):
        return settings.applied(run_from_length(result.timed_run(), length, settings.k or k))
    if info and settings.method:
        raise SimlabError(
            f"{result.source}: its server speculated, but the result lacks accept_length. Give the server's own log."
        )
    run = result.run_without_counts(settings.k or k)
    return settings.applied(run) if run.speculates else run


def read_bench(path: PathLike, k: int | None) -> list[Run]:
    results = read_results(path, "sglang")
    setting_lines = _setting_lines(path) if results else []
    starts = list(filter(_is_start, setting_lines))

    def settings_above(result: Result) -> _SglangSettings:
        start, end = (bisect.bisect_left(some, result.at, key=lambda line: line.at) for some in (starts, setting_lines))
        return _settings_of([starts[start - 1]] if start else setting_lines[max(end - _SETTING_LINES, 0) : end])

    return [_bench_run(result, settings_above(result), k) for result in results]


def read_metrics(path: PathLike, k: int | None) -> list[Run]:
    """Return a run from the gauges, which hold the figures of the last 'Decode batch' line."""
    gauges = {name: value for name, _, value in reversed(metric_samples(path, "sglang"))}
    running, length, rate, speed = (gauges.get(name) or math.nan for name in _GAUGES)
    if not length >= 1:
        return []
    settings = (f"speculative_{name}={gauges.get(f'spec_{name}', 0):.0f}" for name in ("num_steps", "num_draft_tokens"))
    rows = np.array([[running if running >= 1 else 1, length, rate, speed if running >= 1 else 0]])
    run = _timed(_speculative_run(rows, str(path), _parse_settings(" ".join(settings)), k, False), rows)
    caveat = (
        f"The gauges in {path} cover only the server's last {_STEPS_PER_LINE} steps. Its log would give the whole run."
    )
    return [replace(run, concurrency=run.concurrency if run.token_ms else None).with_caveat(caveat)]
