"""Checks `simlab profile --target URL` and `simlab tune --launch` against true speculative runs.

    python benchmarks/server_timing.py speedups PLAIN_URL SPECULATING_URL... [--method M] [--draft-url URL]
    python benchmarks/server_timing.py curve PLAIN_URL NGRAM_URL
    python benchmarks/server_timing.py launch vllm "vllm serve MODEL" DRAFTER --out DIR [--concurrency N]
    python benchmarks/server_timing.py public SWEEPS_FOLDER

`speedups` takes servers of one target and one drafter at several draft lengths, the longest first. It records and
profiles only that one, predicts them all, and then times them, each request on every server in a shuffled turn.
`curve` sets both estimates of the verify curve beside the rounds of an n-gram drafter, which are nearly all verifying.
`launch` runs `tune`. `public` tries the estimate from more requests on published runs of vLLM, which are not bundled.
Nothing else may use the servers, or their machine.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import pandas as pd
from common import PROMPTS

import simlab
from simlab.engines.profiling.from_url import CURVE_SPREAD, TimingPlan, measure_running, usual_context
from simlab.engines.profiling.probes import Probes
from simlab.engines.remote.server import connect
from simlab.engines.remote.streams import timed_together
from simlab.recording.served_drafter import served_drafter
from simlab.simulation.sweeps.as_timed import as_server_times


def speedups(args) -> None:
    if not (args.trace and args.trace.exists()):
        reading = {"limit": args.limit, "max_new_tokens": args.tokens, "method": args.method, "out": args.trace}
        args.trace = simlab.record(args.speculating[0], "served", args.prompts, **reading)
    trace, servers = simlab.load_trace(args.trace), [connect(url) for url in (args.plain, *args.speculating)]
    requests, method = list(trace.requests()), trace.header.method
    lengths = [served_drafter(server, method, 1, requests[0]["prompt"]).k for server in servers[1:]]
    context = usual_context(servers[0], int(np.mean([len(one["prompt"]) + len(one["output"]) / 2 for one in requests])))
    plan = {"context": context, "long_context": 0, "batch_sizes": [1], "widths": range(2, lengths[0] + 2)}
    ways = {"both servers": (args.plain, args.speculating[0], method)}
    ways |= {"drafter alone": (args.plain, args.draft_url, None)} if args.draft_url else {}
    ways |= {"served alone": (args.speculating[0], "served", method)} if args.served_alone else {}
    table, policies = pd.DataFrame(index=pd.Index(lengths, name="k")), [f"static:k={k}" for k in lengths]
    for way, (target, drafter, named) in ways.items():
        profile = simlab.profile_server(target, drafter, method=named, **plan)
        rows = as_server_times(trace, profile, ["recorded"], policies, servers[0].engine)
        table[way], table[f"{way}, low"] = rows["speedup"].values, (rows["speedup"] * rows["low_share"]).values
        print(f"{way}: a step takes {profile.target_ms:.1f} ms, with the spreads {profile.spread}", flush=True)

    token_ms = np.zeros((args.repeats, len(requests), len(servers)))
    for turn, at in np.ndindex(token_ms.shape[:2]):
        for place in random.Random(f"{turn} {at}").sample(range(len(servers)), len(servers)):
            [timed] = timed_together(servers[place], [requests[at]["prompt"]], trace.header.max_new_tokens)
            token_ms[turn, at, place] = timed.decode_ms / max(timed.decoded, 1)
    tokens = np.array([len(one["output"]) - 1 for one in requests])
    usual_ms, each_ms = tokens @ np.median(token_ms, 0), tokens @ token_ms
    each = each_ms[:, :1] / each_ms[:, 1:]
    table["timed"], table["noise"] = usual_ms[0] / usual_ms[1:], each.std(0, ddof=1) / each.mean(0) / len(each) ** 0.5
    for way in ways:
        table[f"{way}, error"] = table[way] / table["timed"] - 1
    print(f"{tokens.sum()} tokens, at {usual_ms[0] / tokens.sum():.1f} ms each when plain:\n{table.round(3).T}")


def curve(args) -> None:
    plain, copying = connect(args.plain), connect(args.ngrams)
    plan = TimingPlan(usual_context(plain), 0, args.widths, repeats=args.repeats)
    estimates = {
        way: measure_running(plain, None, plan._replace(extends=way == "prefix")) for way in ("requests", "prefix")
    }
    probes, plain_probes, steps = Probes(copying), Probes(plain), {}
    for _ in range(args.repeats):
        for width in args.widths if copying.engine == "llamacpp" else [0]:
            round_ms = probes.narrow_round(width, plan.context) if width else probes.round(1, plan.context)
            if round_ms:
                steps.setdefault(probes.widths[1, width][-1], []).append(round_ms / plain_probes.step(1, plan.context))
    table = pd.DataFrame({"true": {width: np.median(some) for width, some in sorted(steps.items())}})
    for way, profile in estimates.items():
        is_reached = table.index <= max(profile.verify_ms, default=1)
        table[way] = np.where(is_reached, profile.verify(table.index) / profile.target_ms, np.nan)
    print(f"A pass in plain steps, by its tokens:\n{table.round(2).T.to_string()}")


def launch(args) -> None:
    options = {"concurrency": args.concurrency, "limit": args.limit, "max_new_tokens": args.tokens, "progress": True}
    options |= {"engine": args.engine, "launch": args.command, "repeats": args.repeats, "out": args.out}
    table = simlab.tune(drafter=args.drafter, prompts=args.prompts, **options).timed
    table["error"] = table["predicted_speedup"] / table["measured_speedup"] - 1
    print(table[["kind", "policy", "predicted_speedup", "measured_speedup", "error", "noise"]].round(3).to_string())


def public(args) -> None:
    """The head's own cost is that for one request. Short prompts are the plain runs less the time to read caches."""
    h100 = pd.read_csv(args.sweeps / "vllm_h100_k_sweeps.csv").query("series == 'qwen3-32b_1xH100'")
    h100 = h100[h100["method"].isin(["none", "eagle3"])].assign(step_ms=h100["median_itl_ms"])
    h100["context"] = (h100["input_tokens"] + h100["output_tokens"] / 2) / h100["requests"]
    a100 = pd.read_csv(args.sweeps / "vllm_a100_concurrency.csv")
    a100 = a100.assign(step_ms=a100["p50_step_ms"], context=a100["prompt_tokens"] + a100["output_tokens"] / 2)
    # These are the milliseconds to read one token's keys and values, for Qwen3-32B and for Llama-3.1-8B.
    series = [("H100", runs, 262144 / 0.8 / 3350e6) for _, runs in h100.groupby("dataset")]
    series += [("A100", runs, 131072 / 0.8 / 2039e6) for _, runs in a100.groupby("workload")]
    rows = []
    for device, runs, read_ms in series:
        plain = runs.query("k == 0").sort_values("concurrency")
        sizes, step_ms = plain["concurrency"].to_numpy(), plain["step_ms"].to_numpy()
        ways = {"long prompts": step_ms, "short prompts": step_ms - sizes * plain["context"].to_numpy() * read_ms}
        for run in runs.query("k > 0 and concurrency > 1 and concurrency * (k + 1) <= @sizes.max()").itertuples():
            size, width = run.concurrency, run.k + 1
            lone_ms, plain_ms = (
                runs.query("k == @run.k and concurrency == 1")["step_ms"].item(),
                np.interp(size, sizes, step_ms),
            )
            for way, ms in ways.items():
                rise_ms, lone_rise_ms = (np.interp(n * width, sizes, ms) - np.interp(n, sizes, ms) for n in (size, 1))
                true_ms = run.step_ms - plain_ms - (lone_ms - step_ms[0] - lone_rise_ms)
                factor, slack_ms = 1 + CURVE_SPREAD, 0.05 * step_ms[0]
                row = {"device": device, "way": way, "error": (rise_ms - true_ms) / run.step_ms}
                rows.append(row | {"held": rise_ms / factor - slack_ms <= true_ms <= rise_ms * factor + slack_ms})
    sizes = {"mean": lambda error: error.abs().mean(), "least": "min", "most": "max", "rounds": "size"}
    figures = {name: ("error", how) for name, how in sizes.items()}
    print(pd.DataFrame(rows).groupby(["way", "device"]).agg(**figures, held=("held", "mean")).round(3).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {check: commands.add_parser(check.__name__) for check in (speedups, curve, launch, public)}
    for check, one in parsers.items():
        one.set_defaults(check=check)
        one.add_argument("--repeats", type=int, default=3)
    for one in (parsers[speedups], parsers[curve]):
        one.add_argument("plain")
    for one in (parsers[speedups], parsers[launch]):
        one.add_argument("--prompts", default=PROMPTS)
        one.add_argument("--limit", type=int, default=12)
        one.add_argument("--tokens", type=int, default=128)
    parsers[speedups].add_argument("speculating", nargs="+")
    parsers[speedups].add_argument("--method")
    parsers[speedups].add_argument("--draft-url", help="a server of the draft model alone, for a second prediction")
    parsers[speedups].add_argument("--served-alone", action="store_true", help="predict without the plain server too")
    parsers[speedups].add_argument("--trace", type=Path, help="keeps the recording for the next run")
    parsers[curve].add_argument("ngrams")
    parsers[curve].add_argument("--widths", type=int, nargs="+", default=[2, 3, 4, 5, 7, 9, 13, 17])
    for name in ("engine", "command", "drafter"):
        parsers[launch].add_argument(name)
    parsers[launch].add_argument("--out", required=True)
    parsers[launch].add_argument("--concurrency", type=int, default=1)
    parsers[public].add_argument("sweeps", type=Path)
    args = parser.parse_args()
    args.check(args)


if __name__ == "__main__":
    main()
