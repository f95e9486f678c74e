"""Replay's speed against the loop that a researcher would write in plain Python, and its growth with size.

    python benchmarks/replay.py speed [--depth 20]
    python benchmarks/replay.py policies [--depth 20]
    python benchmarks/replay.py lengths [--outputs 2000 8000 32000]
    python benchmarks/replay.py size [--millions 1 10 100]
    python benchmarks/replay.py report [--millions 1 10]

The traces repeat the bundled SmolLM2 trace, with its branches cut to the depth. For `lengths`, its outputs are joined
end to end, and the same number of tokens is cut into requests of each length.
"""

import argparse
import itertools
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import seconds, simlab_process
from pyarrow import parquet

import simlab
from simlab.policies import BUILT_IN
from simlab.policies.grids import usual_caps, usual_grid

HARDWARE = "a6000-qwen2.5-32b"
TRACE = "smollm2-1.7b-135m"
GRID = "confidence:threshold=0.001..1..0.001,max=20"
WIDE_GRID = "confidence:threshold=0.02..1..0.02,max=1..20"
DRAFTERS = ["lookup", "lookup:pad=1,match=latest", "ngram-simple", "ngram-map-k", "ngram-mod:match=3,min=1", "suffix"]
ELSEWHERE = {
    "vllm-adaptive": "runs only under load: see load_speed.py",
    "recorded": "is a log's own rounds, and not replayed",
}


def repeated(path: Path, tokens: int, depth: int | None, name: str = TRACE) -> simlab.Trace:
    source = simlab.load_trace(name)
    requests = list(source.requests())
    for branch in (branch for request in requests for branch in request.get("branches", {}).values()):
        branch |= {key: values[: depth - 1] for key, values in branch.items()}
    seed = simlab.Trace.from_requests(
        source.header.fields() | {"depth": depth or source.header.depth}, requests * (8 if depth else 24)
    )
    table, per_group = parquet.ParquetFile(seed.path).read_row_group(0), int(seed.row_group(0).tokens.sum())
    floats = [f"{field.name}.list.element" for field in table.schema if "double" in str(field.type)]
    options = {
        "compression": "zstd",
        "use_dictionary": False,
        "use_byte_stream_split": floats,
        "write_page_checksum": True,
    }
    with parquet.ParquetWriter(path, table.schema, write_statistics=False, **options) as writer:
        for low in range(0, tokens, per_group):
            writer.write_table(table.slice(0, -(-len(table) * min(tokens - low, per_group) // per_group)))
    return simlab.load_trace(path)


def plain_loop(requests: list[dict], eos: set[int], budget: int, cap: int, threshold: float) -> tuple[int, int]:
    """Rounds and drafted tokens of `confidence`, over Python lists."""
    rounds = drafted = 0
    for request in requests:
        output, draft, confidence, branches = (request[key] for key in ("output", "draft", "confidence", "branches"))
        start, size = 0, len(output)
        while start < size:
            at, last, behind = start, min(start + cap, budget - 1), 0
            while at < last:
                if draft[at] != output[at]:
                    behind = 1
                    if confidence[at] >= threshold:
                        for value in branches[str(at)]["confidence"][: last - at - 1]:
                            behind += 1
                            if value < threshold:
                                break
                    break
                at += 1
                if confidence[at - 1] < threshold or draft[at - 1] in eos:
                    break
            rounds, drafted, start = rounds + 1, drafted + at - start + behind, at + 1
    return rounds, drafted


def plain_timer(trace: simlab.Trace):
    """A function from a threshold to the seconds that the plain loop takes over the whole trace, at a cap of 20."""
    tokens, sample = simlab.trace_info(trace)["tokens"], list(itertools.islice(trace.requests(), 1000))
    scale, eos = tokens / sum(len(request["output"]) for request in sample), set(trace.header.eos)
    return lambda threshold: (
        scale * seconds(lambda: plain_loop(sample, eos, trace.header.max_new_tokens, 20, threshold))
    )


def speed(folder: Path, depth: int) -> None:
    trace = repeated(folder / "1m.parquet", 10**6, depth)
    tokens, plain_s = simlab.trace_info(trace)["tokens"], plain_timer(trace)
    profiles = []
    for index in range(20):
        simlab.Profile(draft_ms=1.0 + index, target_ms=50.0, verify_ms={8: 55.0 + index}).save(folder / f"{index}.toml")
        profiles += ["--hardware", folder / f"{index}.toml"]
    sweep = ["sweep", trace.path, "--out", folder / "rows.csv"]
    runs = {
        "1,000 thresholds": [*sweep, "--policy", GRID, *profiles[:2]],
        "the same, 20 profiles": [*sweep, "--policy", GRID, *profiles],
        "50 thresholds x 20 caps": [*sweep, "--policy", WIDE_GRID, *profiles[:2]],
        "replay, bundled trace": ["replay", TRACE, "--policy", "confidence", "--hardware", HARDWARE],
    }
    times, loops = {name: [] for name in runs}, []
    for _ in range(6):  # the first turn compiles, and is left out
        loops.append(statistics.mean(plain_s(threshold) for threshold in (0.1, 0.3, 0.5, 0.7, 0.9)))
        for name, command in runs.items():
            times[name].append(simlab_process(*command))
    loop_s = statistics.median(loops[1:])
    print(f"{tokens:,} tokens, depth {depth}; plain loop {loop_s:.3f} s a setting")
    for name, found in times.items():
        took_s, peak_mb = map(statistics.median, zip(*found[1:]))
        ratio = f", {1000 * loop_s / took_s:.0f} times the plain loop" * ("replay" not in name)
        print(f"{name:26} {took_s:.2f} s, {peak_mb:.0f} MB{ratio}")


def sweep_s(trace: simlab.Trace, settings, **options) -> float:
    return min(seconds(lambda: simlab.sweep(trace, settings, HARDWARE, **options)) for _ in range(3))


def few_settings(name: str) -> list:
    """Settings of a policy that are too few to share a walk."""
    cls = BUILT_IN[name]
    if name == "vllm-schedule":
        return [cls(lengths=[length, 3, 0]) for length in range(2, 11)]
    if name == "sglang-adaptive":
        return simlab.grid(cls, start="0/1/3/5/7")
    key = next(key for key in ("k", "nodes", "max") if key in cls.parameters())
    return simlab.grid(cls, **{key: "12..20" if key == "max" else "2..10"})


def policies(folder: Path, depth: int) -> None:
    trace = repeated(folder / "1m.parquet", 10**6, depth)
    loop_s = statistics.median(map(plain_timer(trace), (0.1, 0.3, 0.5, 0.7, 0.9)))
    print(f"A million tokens; plain loop {loop_s:.3f} s. In ms, one setting with the reading, and each further one:")
    for name, cls in BUILT_IN.items():
        if name in ELSEWHERE:
            print(f"  {name:16} {ELSEWHERE[name]}")
            continue
        own = repeated(folder / "trees.parquet", 10**6, None, "smollm2-135m-eagle3") if name == "tree" else trace
        settings = few_settings(name)
        one_s, all_s = sweep_s(own, settings[:1]), sweep_s(own, settings)
        each_s = (all_s - one_s) / (len(settings) - 1)
        line = f"  {name:16} {1000 * one_s:5.0f}, {1000 * each_s:5.1f}: {loop_s / each_s:4.0f} times the plain loop"
        if cls()._rung:
            grid = usual_grid(cls, usual_caps(depth))
            line += f"; {1000 * (sweep_s(own, grid) - one_s) / len(grid):.2f} in its usual grid of {len(grid)}"
        print(line, flush=True)


def joined(path: Path, length: int, tokens: int, depth: int) -> simlab.Trace:
    """Requests of `length` output tokens. The confidences are shaken, so that repeats of the text do not tie."""
    source, random = simlab.load_trace(TRACE), np.random.default_rng(0)
    names, eos = ("output", "draft", *source.header.signals), source.header.eos
    positions = [
        ([request[name][at] for name in names], request["branches"].get(str(at)))
        for request in source.requests()
        for at, token in enumerate(request["output"])
        if token not in eos
    ]

    def cut(branch: dict) -> dict:
        """One that the recording's budget had ended now ends at an EOS."""
        ended = {key: [*values, eos[0] if key == "draft" else 0.5] for key, values in branch.items()}
        return {key: values[: depth - 1] for key, values in (branch if {*eos} & {*branch["draft"]} else ended).items()}

    stream, requests = itertools.cycle(positions), []
    for number in range(tokens // length):
        rows, branches = zip(*itertools.islice(stream, length))
        request = dict(zip(names, map(list, zip(*rows))), id=str(number), prompt=[number + 10])
        request["confidence"] = (request["confidence"] * random.uniform(0.99, 1, length)).tolist()
        request["branches"] = {str(at): cut(branch) for at, branch in enumerate(branches) if branch}
        requests.append(request)
    simlab.Trace.from_requests(source.header.fields() | {"depth": depth, "max_new_tokens": length}, requests).save(path)
    return simlab.load_trace(path)


def lengths(folder: Path, depth: int, outputs: list[int]) -> None:
    tokens = 4 * max(outputs)
    traces = [joined(folder / f"{length}.parquet", length, tokens, depth) for length in outputs]
    print(
        f"Seconds for {tokens:,} tokens, in outputs of {', '.join(map(str, outputs))}. Equal times are linear growth."
    )

    def show(label: str, measure) -> None:
        times = [measure(trace) for trace in traces]
        print(f"  {label:28}", *(f"{took_s:7.3f}" for took_s in times), f" x{times[-1] / times[0]:.1f}", flush=True)

    for name in (name for name in BUILT_IN if name not in (*ELSEWHERE, "tree")):
        show(name, partial(sweep_s, settings=few_settings(name)))
    for drafter in DRAFTERS:
        show(drafter, partial(sweep_s, settings="static:k=2/8", drafter=drafter))
    for name in ("confidence", "hf-adaptive"):
        sweep = partial(simlab.sweep, policies=name, hardware=HARDWARE, compiled=False)
        show(f"{name}, interpreted", lambda trace, sweep=sweep: seconds(partial(sweep, trace)))
    report = ["--hardware", HARDWARE, "--out", folder / "report"]
    simlab_process("report", traces[0].path, *report)  # it compiles
    show("the default report", lambda trace: simlab_process("report", trace.path, *report)[0])


def size(folder: Path, depth: int, millions: list[int]) -> None:
    for count in millions:
        trace = repeated(folder / "trace.parquet", count * 10**6, depth)
        took_s, peak_mb = simlab_process(
            "sweep", trace.path, "--policy", GRID, "--policy", "static:k=1..16", "--hardware", HARDWARE
        )
        print(
            f"{count:4} M tokens, {trace.path.stat().st_size / 2**20:,.0f} MB: sweep {took_s:.1f} s, {peak_mb:.0f} MB",
            flush=True,
        )
        if count <= 10:
            trace.export(folder / "trace.jsonl")
            took_s, peak_mb = simlab_process("import", folder / "trace.jsonl", "--out", folder / "again.parquet")
            print(f"     import from the open form {took_s:.1f} s, {peak_mb:.0f} MB")


def report(folder: Path, depth: int, millions: list[int]) -> None:
    """The peak is that of the largest process. The one that draws the figures takes about 150 MB more."""
    options = ["--hardware", HARDWARE, "--out", folder / "report"]
    simlab_process("report", TRACE, *options)  # it compiles
    for count in millions:
        took_s, peak_mb = simlab_process("report", repeated(folder / "t.parquet", count * 10**6, depth).path, *options)
        page_mb = (folder / "report" / "index.html").stat().st_size / 2**20
        print(f"{count:4} M tokens: report {took_s:.1f} s, {peak_mb:.0f} MB, page {page_mb:.1f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "policies", "lengths", "size", "report"])
    parser.add_argument("--depth", type=int, default=20)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--outputs", type=int, nargs="+", default=[2000, 8000, 32000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {
            "speed": speed,
            "policies": policies,
            "lengths": partial(lengths, outputs=args.outputs),
            "size": partial(size, millions=args.millions),
            "report": partial(report, millions=args.millions),
        }
        jobs[args.what](Path(scratch), args.depth)
