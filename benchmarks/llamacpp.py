"""`simlab tune` and its predictions, against a grid of settings on a real llama-server.

    python benchmarks/llamacpp.py LLAMACPP_BINARIES WORK_DIR

It needs a build with this machine's own kernels, and an idle machine. `tune` runs on some of the bundled prompts, with
SmolLM2-1.7B and 135M in Q8_0. Other prompts are then recorded, and every setting of the grid is predicted for them from
the profile that `tune` left. Only then does the grid run, with the flags that `tune` picked among its settings.
"""

import argparse
import json
import time
from pathlib import Path

import pandas as pd
from common import PROMPTS
from gguf_files import smollm2

import simlab
from simlab.advice.tuning.llamacpp import LlamaCppSetup
from simlab.advice.tuning.search import settings_of
from simlab.advice.tuning.setup import Source
from simlab.advice.tuning.timing import Stopwatch
from simlab.engines.llamacpp.models import Models
from simlab.recording.journal import Journal
from simlab.recording.plan import Item
from simlab.recording.workload import Workload
from simlab.simulation.sweeps.as_timed import as_server_times

GRID = [
    *(("recorded", f"llamacpp:max={k},p_min=0") for k in (1, 3, 5, 7)),
    *(("recorded", f"llamacpp:max={k},p_min={p_min}") for k, p_min in ((3, 0.5), (7, 0.5), (16, 0.75))),
    ("ngram-simple:n=3,m=7", "static:k=64"),
    ("ngram-simple:n=3,m=7+recorded:max=3", "llamacpp:max=64,p_min=0"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--tuned-on", type=int, default=15, help="prompts, from the first")
    parser.add_argument("--prompts", type=int, default=8, help="of the grid, from the next")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    files, prompts = [smollm2(size, args.work) for size in ("1.7B", "135M")], simlab.read_prompts(PROMPTS)
    shared = {"llamacpp": args.binaries, "max_new_tokens": args.tokens, "progress": True}
    if not (args.work / "tuned" / "tune.json").exists():
        simlab.tune(*files, prompts[: args.tuned_on], out=args.work / "tuned", **shared)
    tuned = json.loads((args.work / "tuned" / "tune.json").read_text())
    picked = [(row["drafter"], row["policy"]) for row in tuned["timed"] if row["settings"] == tuned["settings"]]
    print(f"tune took {tuned['seconds'] / 60:.1f} minutes, and picked {tuned['settings']}\n{tuned['reason']}")

    profile, models = simlab.load_profile(args.work / "tuned" / "profile.toml"), Models(*files, args.binaries)
    path = args.work / "others.parquet"
    if not path.exists():
        simlab.record(*files, prompts[args.tuned_on :][: args.prompts], out=path, depth=16, **shared)
    trace, grid = simlab.load_trace(path), list(dict.fromkeys(GRID + picked))
    table = pd.concat(
        [as_server_times(trace, profile, [drafter], [policy]) for drafter, policy in grid], ignore_index=True
    )
    table = table[["drafter", "policy", "speedup", "drafted", "accepted"]]
    table["flat"] = [as_server_times(trace, profile.flattened(), [one], [other])["speedup"][0] for one, other in grid]
    print(f"Predicted, for {simlab.trace_info(trace)['tokens']} tokens:\n{table.to_string()}", flush=True)

    items = [Item(request["id"], None, request["prompt"], request["output"]) for request in trace.requests()]
    setup, source = LlamaCppSetup(models, Workload(args.tokens)), Source(trace, profile, str(files[1]))
    settings, began_s = [settings_of(setup, source, *pair) for pair in grid], time.monotonic()
    with Journal(args.work / "grid.partial", {"kind": "grid", "tokens": args.tokens}) as journal:  # keeps each repeat
        measured, _ = Stopwatch(setup, journal).compare(settings, items, args.repeats, show=True)
    table = table.join(pd.DataFrame([measured[one] for one in settings]).add_prefix("live_"))
    for name in ("speedup", "drafted", "accepted"):
        table[f"{name}_error"] = table[name] / table[f"live_{name}"] - 1
    table["flat_error"] = table["flat"] / table["live_speedup"] - 1
    print(table.round(3).to_string())
    print(f"The grid took {(time.monotonic() - began_s) / 60:.1f} minutes. Plain: {measured[''].tok_s:.1f} tokens/s.")
    fixed = table[: len(GRID)]
    print(f"Mean sizes:\n{fixed.filter(regex='error|noise').abs().mean().round(4).to_string()}")
    ours = table["live_speedup"][grid.index(picked[0])] if picked else 1.0
    print(f"tune's pick: {ours:.3f}, {ours / fixed['live_speedup'].max() - 1:+.1%} against the grid's best.")


if __name__ == "__main__":
    main()
