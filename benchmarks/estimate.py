"""How well `estimate` predicts other people's sweeps from names, with each source left out of the fit that scores it.

    python benchmarks/estimate.py SWEEPS_FOLDER STEP_TIMES_FOLDER

The second folder is that of spreads.py, and the sources are not bundled. docs/accuracy.md names them.
The first has community_k_sweeps.csv, vllm_h100_k_sweeps.csv and m4_mlx_qwen2.5-7b_0.5b.csv, which advice.py and
public_sweeps.py describe, and vllm_a100_concurrency.csv.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import common  # noqa: F401
import numpy as np
import pandas as pd
import spreads as step_times

from simlab.advice import published
from simlab.advice.published import Expected, Pairing, logit, rate_of
from simlab.advice.supposed import Supposition
from simlab.core.metrics import SPEEDUPS
from simlab.engines.profiling.from_names import find_drafter, find_model, profile_from_names
from simlab.hardware import catalogue
from simlab.hardware.spreads import SPREADS, Spread, spread_of
from simlab.hardware.target_passes import Conditions
from simlab.simulation.counts import independent_tokens

HELD, DOUBT_HELD = 0.975, 0.9  # A server's range is set to hold this share of runs, and a doubt this share of curves.
QWEN, LLAMA = "Qwen/Qwen3.8-27B", "meta-llama/Llama-3.1-8B-Instruct"
# Each series' target, device, bits and number of devices. The sources say "4-bit" or "Q4", which is taken as Q4_K_M.
# Left out are 3060-moe, whose experts lie in the CPU's memory, and mlxcel, which adapts its length.
COMMUNITY = {
    "3090": (QWEN, "rtx-3090", 4.85, 1),
    "5090": (QWEN, "rtx-5090", 4.85, 1),
    "v100": (QWEN, "v100", 4.85, 1),
    "m3ultra": (QWEN, "m3-ultra", 4.85, 1),
    "dflash2": (QWEN, "rtx-5090", 8, 2),  # It states no precision. Its plain step is that of 8 bits.
    "roofline": (LLAMA, "rtx-5090", None, 1),
}

# These authors also timed some of the passes that spreads.py reads, under these names.
TIMED_PASSES = {
    "justLxy": "5090-vllm",
    "manojarulmurugan": "a100-vllm",
    "tomasruizt": "h100-vllm",
    "sathvik-vadari": "m4-mlx",
}


class Series(NamedTuple):
    source: str
    target: str
    drafter: str
    device: str
    engine: str
    runs: pd.DataFrame  # The columns are k, tokens and speedup.
    bits: float | None = None
    devices: int = 1
    batch_size: int = 1
    context: int | None = None


def _runs(k, tokens, speedup) -> pd.DataFrame:
    return pd.DataFrame({"k": np.array(k), "tokens": np.array(tokens), "speedup": np.array(speedup)})


def read_series(folder: Path) -> Iterator[Series]:
    table = pd.read_csv(folder / "community_k_sweeps.csv")
    for name, rows in table[~(table["p_min"] > 0)].groupby("series", sort=False):
        if facts := COMMUNITY.get(name.partition("-")[0]):
            (target, device, bits, count), first, rows = facts, rows.iloc[0], rows[rows["k"] > 0]
            runs = _runs(rows["k"], rows["tokens_per_round"], first.ms_per_token / rows["ms_per_token"])
            engine, source = first.engine.split()[0].replace(".", ""), first.source.split("/")[3]
            yield Series(source, target, first.drafter_kind, device, engine, runs, bits, count, int(first.concurrency))
    table = pd.read_csv(folder / "vllm_h100_k_sweeps.csv")
    for (*_, method, drafter, size), rows in table[table["k"] > 0].groupby(
        ["series", "dataset", "method", "drafter", "concurrency"]
    ):
        runs = _runs(rows["k"], rows["acceptance_length"], rows["speedup_tpot"])
        drafter = f"Qwen/{drafter}" if method == "draft_model" else method
        yield Series("tomasruizt", "Qwen/Qwen3-32B", drafter, "h100-sxm", "vllm", runs, batch_size=int(size))
    table = pd.read_csv(folder / "vllm_a100_concurrency.csv")
    for (weights, _, size), rows in table.groupby(["weights", "workload", "concurrency"]):
        plain, run = rows.sort_values("k").itertuples()
        runs = _runs([run.k], [run.tokens_per_round], [run.tokens_per_round * plain.mean_step_ms / run.mean_step_ms])
        bits, context = None if weights == "fp16" else 4.25, run.prompt_tokens + run.output_tokens // 2
        yield Series("manojarulmurugan", LLAMA, "eagle3", "a100-80gb", "vllm", runs, bits, 1, int(size), context)
    for _, rows in pd.read_csv(folder / "m4_mlx_qwen2.5-7b_0.5b.csv").groupby("power"):
        tokens = [independent_tokens(row.per_token_acceptance_p, [row.k])[0] for row in rows.itertuples()]
        pair = "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"
        yield Series("sathvik-vadari", *pair, "m4", "mlx", _runs(rows["k"], tokens, rows["measured_speedup"]), 4.5)


def predicted(series: Series, given: bool = True) -> pd.DataFrame:
    """Return the series' runs beside their estimates. Without `given`, no curve of its target or its source is used."""
    target = find_model(series.target)
    drafter, runs = find_drafter(series.drafter, target), series.runs
    sizing = {"bits": series.bits, "tensor_parallel": series.devices, "context": series.context}
    profile = profile_from_names(target, drafter, series.device, series.engine, **sizing)
    acceptance = Expected(dict(zip(runs["k"].tolist(), (runs["tokens"] - 1) / runs["k"])))
    if not given:
        others = [one for one in catalogue.curves() if one.target != series.target and series.source not in one.source]
        share = drafter.model and published.size_share(target.config, drafter.model.config)
        acceptance = published.expected(others, Pairing(series.target, drafter.method.name, drafter.name, share), None)
    conditions = Conditions(series.batch_size, series.context or 0, series.engine, context_given=bool(series.context))
    table = Supposition(profile, conditions, drafter.method.name, acceptance, runs["k"].max()).curve.table()
    ends = {name: table[key][runs["k"] - 1] for name, key in zip(("figure", "low", "high"), SPEEDUPS)}
    facts = {"source": series.source, "local": spread_of(series.engine).local, "batch_size": series.batch_size}
    rows = runs.assign(**ends, **facts)
    return rows.assign(error=rows["figure"] / rows["speedup"] - 1, held=rows["speedup"].between(rows.low, rows.high))


def scored(series: list[Series], spreads: dict[str, Spread], given: bool = True) -> pd.DataFrame:
    shipped = dict(SPREADS)
    SPREADS.update(spreads)
    try:
        return pd.concat([predicted(one, given) for one in series], ignore_index=True)
    finally:
        SPREADS.update(shipped)


def by_source(rows: pd.DataFrame, values: pd.Series) -> float:
    """Return a mean in which every source has the same weight."""
    return values.groupby(rows["source"]).mean().mean()


class Fits:
    """Scores each candidate for a constant once, on the runs with one request, so that any source can be left out."""

    def __init__(self, series: list[Series], passes: pd.DataFrame) -> None:
        self.passes = passes
        alone = [one for one in series if one.batch_size == 1]
        self.servers, local = ([one for one in alone if spread_of(one.engine).local == kind] for kind in (False, True))
        self.rounds = self._tried(self.servers, "server", [{"round_steps": n / 100} for n in range(11)])
        self.states = self._tried(local, "local", [{"state_steps": n / 50} for n in range(16)])

    @staticmethod
    def _tried(series: list[Series], kind: str, changes: list[dict]) -> list[tuple[dict, pd.DataFrame]]:
        return [(change, scored(series, {kind: SPREADS[kind]._replace(**change)})) for change in changes]

    def spreads(self, without: str | None = None) -> dict[str, Spread]:
        def misfit(tried: tuple[dict, pd.DataFrame]) -> float:
            rows = tried[1][tried[1]["source"] != without]
            return by_source(rows, np.log1p(rows["error"]).abs())

        verifying = step_times.derived(self.passes, TIMED_PASSES.get(without))
        server = verifying["server"]._replace(**min(self.rounds, key=misfit)[0])
        others = [one for one in self.servers if one.source != without]
        for factor in np.arange(1.1, 3, 0.05).round(2).tolist():
            server = server._replace(draft_low=round(1 / factor, 2), draft_high=factor)
            rows = scored(others, {"server": server})
            if by_source(rows, rows["held"]) >= HELD:
                break
        return {"server": server, "local": verifying["local"]._replace(**min(self.states, key=misfit)[0])}


def summary(rows: pd.DataFrame) -> pd.Series:
    error, width = 100 * rows["error"].abs(), rows["high"] / rows["low"]
    figures = {"runs": len(rows), "median %": error.median(), "90th %": error.quantile(0.9)}
    return pd.Series(figures | {"held": rows["held"].mean(), "top/bottom": width.median(), "widest": width.max()})


def report(rows: pd.DataFrame) -> None:
    sizes = pd.cut(rows["batch_size"], [0, 1, 8, 32, np.inf], labels=["1", "2 to 8", "16 to 32", "over 32"])
    kinds = rows["local"].map({True: "local", False: "vLLM"})
    for keys in ([kinds, sizes], [kinds, rows["batch_size"] > 1, rows["source"]]):
        print(rows.groupby(keys, observed=True)[[*rows]].apply(summary).round(2).to_string(), end="\n\n")


def acceptance_errors() -> pd.DataFrame:
    """Predict each published curve from the others, leaving out its pair, its task, or only itself."""
    curves, rows = [curve for curve in catalogue.curves() if curve.method != "ngram"], []
    for curve in curves:
        pair = published.pair_of(curve)
        is_pair = [one[:3] == curve[:3] for one in curves]
        kept = {
            "other pairs": [one for one, same in zip(curves, is_pair) if not same],
            "pair": [one for one, same in zip(curves, is_pair) if not (same and one.task == curve.task)],
            "pair and task": [one for one in curves if one is not curve],
        }
        for basis, others in kept.items():
            for task in (curve.task, None)[: 1 if basis == "pair and task" else 2]:
                found = published.expected(others, pair._replace(drafter=pair.drafter or None), task)
                shared = found.rates.keys() & curve.tokens_per_round.keys()
                if found.basis == basis and shared:
                    k = min(shared, key=lambda k: abs(k - 3))
                    error = (1 + k * found.rates[k]) / curve.tokens_per_round[k] - 1
                    miss = logit(found.rates[k]) - logit(rate_of(curve, k))
                    rows.append((basis, bool(task), str(curve[:3]), abs(error), abs(miss)))
    return pd.DataFrame(rows, columns=["basis", "task given", "pair", "error", "miss"])


def doubt_of(rows: pd.DataFrame) -> float:
    weights = 1 / rows.groupby("pair")["miss"].transform("size")
    return round(float(np.quantile(rows["miss"], DOUBT_HELD, weights=weights, method="inverted_cdf")), 1)


def report_acceptance() -> None:
    for basis, rows in acceptance_errors().groupby("basis"):
        others = {pair: doubt_of(rows[rows["pair"] != pair]) for pair in set(rows["pair"])}
        held = rows["miss"] <= rows["pair"].map(others)
        print(f"{basis}: doubt {doubt_of(rows)} (simlab ships {published.DOUBTS[basis]}), {len(others)} pairs")
        for given, part in rows.groupby("task given"):
            median, far = 100 * part["error"].quantile([0.5, 0.9])
            share = held[part.index].mean()
            print(f"  task given: {given}, {len(part)} curves, error {median:.0f}%, {far:.0f}%, held {share:.0%}")


if __name__ == "__main__":
    every = list(read_series(Path(sys.argv[1])))
    fits = Fits(every, step_times.cuts(Path(sys.argv[2])))
    for kind, spread in fits.spreads().items():
        print(kind, spread, "" if spread == SPREADS[kind] else "(not what simlab ships)")
    folds = {source: fits.spreads(source) for source in {one.source for one in every}}
    for given in (True, False):
        print("\nWith each run's own acceptance:" if given else "With the acceptance of other targets and sources:")
        chosen = [one for one in every if given or one.batch_size == 1]
        report(pd.concat([scored([one], folds[one.source], given) for one in chosen], ignore_index=True))
    report_acceptance()
