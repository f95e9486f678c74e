"""`simlab load` against published runs of vLLM at several concurrencies. docs/accuracy.md names the source.

    python benchmarks/load_a100.py RUNS.csv [--save PROFILE.toml]

RUNS.csv has a row for each run: weights, workload, concurrency, k, requests, prompt_tokens, output_tokens,
tokens_per_round, throughput_tok_s, mean_ttft_ms, mean_step_ms, p50_step_ms, mean_latency_ms and p99_latency_ms.
"""

import argparse
from functools import cache

import common  # noqa: F401
import numpy as np
import pandas as pd
from scipy.optimize import brentq

import simlab
from simlab.engines.profiling.from_runs import profile_from_runs
from simlab.engines.run import Streaming


def as_run(row, median: bool = True) -> simlab.Run:
    """The row as `vllm bench serve` would report it."""
    gaps_ms = row.mean_step_ms, row.p50_step_ms if median else None
    served = Streaming(row.prompt_tokens, row.output_tokens, row.mean_ttft_ms, *gaps_ms)
    rounds = 1000 * bool(row.k)
    counts = (rounds, rounds * row.k, rounds * (row.tokens_per_round - 1))
    token_ms = row.mean_step_ms / row.tokens_per_round
    return simlab.Run("vllm", f"k={row.k}", *counts, (), token_ms, row.concurrency, streaming=served)


def profile_of(rows: pd.DataFrame, median: bool = True) -> simlab.Profile:
    return profile_from_runs([as_run(row, median) for row in rows.itertuples()], [])


@cache
def trace_of(prompt_tokens: int, tokens: int, k: int, tokens_per_round: float) -> simlab.Trace:
    """Requests of the mean lengths, whose tokens are accepted independently, so often that a round yields this many."""
    draws = np.random.default_rng(0).random((64, tokens))

    def yielded(acceptance: float) -> float:
        rounds = 0
        for right in (draws < acceptance).tolist():
            at = 0
            while at < tokens:
                at, rounds = at + [*right[at : at + k], False].index(False) + 1, rounds + 1
        return draws.size / rounds

    wrong = draws >= brentq(lambda acceptance: yielded(acceptance) - tokens_per_round, 0.01, 0.99, xtol=1e-4)
    requests = (
        {"id": str(n), "prompt": [1] * prompt_tokens, "output": [1] * tokens, "draft": (1 + row).tolist()}
        for n, row in enumerate(wrong)
    )
    return simlab.Trace.from_requests({"kind": "autoregressive", "max_new_tokens": tokens}, requests)


def errors(rows: pd.DataFrame, profile: simlab.Profile) -> list[dict]:
    """Per cent, for each pair of runs with and without speculation."""
    found = []
    for row in rows[rows["k"] > 0].itertuples():
        plain = rows[(rows["k"] == 0) & (rows["concurrency"] == row.concurrency)].iloc[0]
        trace = trace_of(row.prompt_tokens, row.output_tokens, row.k, row.tokens_per_round)
        load = {"concurrency": row.concurrency, "requests": row.requests}
        ours = simlab.load(trace, f"static:k={row.k}", profile, **load).summary
        gain = row.throughput_tok_s / plain.throughput_tok_s
        own = {name: 100 * (ours[name] / getattr(row, name) - 1) for name in _COMPARED}
        labels = {"workload": row.workload, "concurrency": row.concurrency}
        found.append(
            labels | {"measured": gain, "predicted": ours["speedup"], "gain": 100 * (ours["speedup"] / gain - 1)} | own
        )
    return found


_COMPARED = ("throughput_tok_s", "mean_latency_ms", "p99_latency_ms", "mean_ttft_ms")


def show(title: str, found: list[dict], each: bool) -> None:
    table = pd.DataFrame(found)
    sizes = table.loc[table["concurrency"] > 1, ["gain", *_COMPARED]].abs()
    print(f"\n{title}: % error over the {len(sizes)} pairs above concurrency 1")
    print(sizes.agg(["mean", "max"]).round(1).to_string())
    if each:
        print(table.round(2).to_string(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs")
    parser.add_argument("--save", help="Write the profile of the first workload.")
    parser.add_argument("--rows", action="store_true", help="Print every pair.")
    given = parser.parse_args()
    groups = dict(list(pd.read_csv(given.runs).groupby(["weights", "workload"], sort=False)))
    if given.save:
        profile_of(next(iter(groups.values()))).save(given.save)

    def no_prefill(rows: pd.DataFrame) -> simlab.Profile:
        return profile_of(rows).model_copy(update={"prefill_token_ms": 0.0, "draft_prefill_token_ms": 0.0})

    for title, make in {
        "Each workload's own step times": profile_of,
        "The same, without prefill": no_prefill,
        "From its mean times alone": lambda rows: profile_of(rows, median=False),
    }.items():
        show(title, [pair for rows in groups.values() for pair in errors(rows, make(rows))], given.rows)
    left_out = [
        pair
        for rows in groups.values()
        for size in sorted(set(rows["concurrency"]))[1:-1]
        for pair in errors(rows[rows["concurrency"] == size], profile_of(rows[rows["concurrency"] != size]))
    ]
    show("A concurrency left out of the profile", left_out, given.rows)
    others = [
        pair
        for key, rows in groups.items()
        for other, known in groups.items()
        if other != key and other[0] == key[0]
        for pair in errors(rows, profile_of(known))
    ]
    show("Another workload's profile, with the same weights", others, given.rows)


if __name__ == "__main__":
    main()
