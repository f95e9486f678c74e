"""The figures of a server's run, and of several runs together. docs/hardware.md defines them."""

from typing import Any, NamedTuple

import numpy as np

from simlab.core.metrics import measures
from simlab.simulation.serving.server import Server
from simlab.simulation.student import student_t

TIMES = tuple(f"{which}_{name}_ms" for name in ("ttft", "tpot", "latency") for which in ("mean", "p50", "p99"))
_WITH_INTERVALS = ("throughput_tok_s", "throughput_req_s", *TIMES)
_COUNTS = ("rounds", "drafted", "accepted", "draft_passes", "open_rounds", "longest_drafted")


class ServerRun(NamedTuple):
    figures: dict[str, float]
    counts: dict[str, int]
    batch_ms: np.ndarray  # This is the time of the steps with each number of rounds.


def request_times(server: Server) -> dict[str, np.ndarray]:
    """Return each request's times. A request of a single token has no time per token."""
    later_tokens = np.where(server.tokens > 1, server.tokens - 1, np.nan)
    return {
        "queued_ms": server.admitted_ms - server.arrival_ms,
        "ttft_ms": server.first_token_ms - server.arrival_ms,
        "tpot_ms": (server.done_ms - server.first_token_ms) / later_tokens,
        "latency_ms": server.done_ms - server.arrival_ms,
    }


def measured(server: Server) -> ServerRun:
    state, times, batch_ms = server.state[0], request_times(server), server.batch_ms
    seconds, tokens = state["now_ms"] / 1000, int(server.tokens.sum())
    figures = {"throughput_tok_s": tokens / seconds, "throughput_req_s": len(server.picks) / seconds}
    for name in ("ttft_ms", "tpot_ms", "latency_ms"):
        known = times[name][~np.isnan(times[name])]
        values = [known.mean(), *np.percentile(known, [50, 99])] if len(known) else [np.nan] * 3
        figures |= dict(zip((f"mean_{name}", f"p50_{name}", f"p99_{name}"), values))
    figures |= {
        "mean_queued_ms": times["queued_ms"].mean(),
        "mean_running": state["occupied_ms"] / state["now_ms"],
        "mean_batch_size": np.arange(len(batch_ms)) @ batch_ms / batch_ms.sum(),
        "utilisation": batch_ms.sum() / state["now_ms"],
        "duration_s": seconds,
        "preemptions_per_request": state["preemptions"] / len(server.picks),
    }
    counts = {"requests": len(server.picks), "tokens": tokens} | {name: int(state[name]) for name in _COUNTS}
    return ServerRun(figures, counts, batch_ms)


def half_range_95(values: np.ndarray) -> float:
    """Return half the width of the range that holds 95% of such values, by Student's t. One value gives NaN."""
    return float(student_t(len(values) - 1, 0.05) * values.std(ddof=1)) if len(values) > 1 else np.nan


def _margin(values: np.ndarray) -> float:
    """Return half the width of a 95% interval of the values' mean."""
    return half_range_95(values) / len(values) ** 0.5


def _by_run(runs: list[ServerRun], name: str) -> np.ndarray:
    return np.array([run.figures[name] for run in runs])


def speedup_range(runs: list[ServerRun], plain: list[ServerRun], by_throughput: bool) -> tuple[float, float, float]:
    """Return the speedup and its interval over the seeds. Each run is paired with the plain run of the same seed."""
    above, below = (_by_run(runs, "throughput_tok_s"), _by_run(plain, "throughput_tok_s"))
    if not by_throughput:
        above, below = _by_run(plain, "mean_latency_ms"), _by_run(runs, "mean_latency_ms")
    speedup, factor = float(above.mean() / below.mean()), float(np.exp(np.nan_to_num(_margin(np.log(above / below)))))
    return speedup, speedup / factor, speedup * factor


def end_shares(first: float, ends: list[float]) -> tuple[float, float]:
    """Return the least and the greatest of a figure's values at the ends of the range, as shares of its usual one."""
    shares = [1.0, *(end / first for end in ends if first > 0)]
    return min(shares), max(shares)


def summary(runs: list[ServerRun], plain: list[ServerRun], ends: list[ServerRun]) -> dict[str, Any]:
    """Return the mean of each figure over the seeds, with its range, and the metrics of the rounds.

    `ends` are the first run again, at the ends of what is unsure.
    """
    means: dict[str, Any] = {}
    for name in runs[0].figures:
        values = _by_run(runs, name)
        means[name] = mean = float(values.mean())
        if name in _WITH_INTERVALS:
            margin = np.nan_to_num(_margin(values)) if ends else _margin(values)
            low_share, high_share = end_shares(values[0], [end.figures[name] for end in ends])
            means[f"{name}_low"] = float(np.maximum(mean - margin, 0) * low_share)
            means[f"{name}_high"] = float((mean + margin) * high_share)
    for name in ("throughput_tok_s", "mean_latency_ms"):
        means[f"baseline_{name}"] = float(_by_run(plain, name).mean())
    total = {name: sum(run.counts[name] for run in runs) for name in runs[0].counts}
    return means | {
        "requests": runs[0].counts["requests"],
        "seeds": len(runs),
        **measures(total, "acceptance_rate", "tokens_per_round", "mean_drafted", "passes_per_round"),
        "longest_drafted": max(run.counts["longest_drafted"] for run in runs),
    }
