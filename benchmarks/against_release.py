"""The common jobs as whole processes, in this checkout and in another, such as an earlier release's.

    python benchmarks/against_release.py CHECKOUT [--repeats 3] [JOB...]

The two take turns on the same files, in the same environment. Each time is the median of the repeats, and the ratio is
the median of the turns' own ratios. Both are compiled to bytecode first, as pip does. A first turn fills numba's cache
and is left out. "first-demo" has an empty cache of its own each time, as after installing. The last column compares the
processor's time, which other work on the machine disturbs less.
"""

import argparse
import compileall
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ROOT, seconds
from importing import MAKERS
from replay import HARDWARE, WIDE_GRID, repeated

TRACE, MILLION = "smollm2-1.7b-135m", 10**6
LOG = ROOT / "tests" / "data" / "logs" / "vllm-0.35.log"


def million(folder: Path) -> list:
    return [repeated(folder / "1m.parquet", MILLION, 20).path, "--hardware", HARDWARE]


# Each job makes its input in a folder, and gives its arguments and the name of its output, if it has one.
JOBS = {
    "help": lambda folder: (["--help"], None),
    "advise": lambda folder: (["advise", LOG, "--hardware", "a100-vllm-llama3.1-8b-eagle3"], None),
    "estimate": lambda folder: (["estimate", "--acceptance", "0.7", "--hardware", HARDWARE], None),
    "recommend": lambda folder: (["recommend", TRACE, "--hardware", HARDWARE, "--engine", "llamacpp"], None),
    "recommend-vllm": lambda folder: (["recommend", TRACE, "--hardware", HARDWARE, "--engine", "vllm"], None),
    "replay": lambda folder: (["replay", TRACE, "--policy", "confidence", "--hardware", HARDWARE], None),
    "grid": lambda folder: (["sweep", *million(folder), "--policy", WIDE_GRID], "rows.csv"),
    "import-tokens": lambda folder: (["import", MAKERS["tokens"](folder, MILLION)], "trace.parquet"),
    "import-rounds": lambda folder: (["import", MAKERS["csv"](folder, MILLION)], "trace.parquet"),
    "report": lambda folder: (["report", TRACE, "--hardware", HARDWARE], "report"),
    "report-million": lambda folder: (["report", *million(folder)], "report"),
    "first-demo": lambda folder: (["demo"], "demo"),
}


def processor_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def run_s(checkout: Path, arguments: list, out: str | None, cold: bool) -> tuple[float, float]:
    """The seconds of one run, by the clock and on the processor."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "simlab", *arguments, *(["--out", Path(scratch) / out] if out else [])]
        env = os.environ | {"PYTHONPATH": str(checkout)} | ({"NUMBA_CACHE_DIR": f"{scratch}/cache"} if cold else {})
        before_s = processor_s()
        took_s = seconds(lambda: subprocess.run(command, cwd=checkout, env=env, capture_output=True, check=True))
        return took_s, processor_s() - before_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_intermixed_args()
    for checkout in (given.checkout, ROOT):
        compileall.compile_dir(checkout / "simlab", quiet=1)
    print("| Job | Theirs | Ours | Ratio | Its range | On the processor |\n" + "|---" * 6 + "|")
    for name in given.jobs or JOBS:
        cold = name == "first-demo"
        with tempfile.TemporaryDirectory() as folder:
            job = JOBS[name](Path(folder))
            turns = [
                [run_s(checkout, *job, cold) for checkout in (given.checkout, ROOT)]
                for _ in range(given.repeats + (not cold))
            ][-given.repeats :]
        theirs_s, ours_s = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
        ratios, on_processor = ([ours[clock] / theirs[clock] for theirs, ours in turns] for clock in (0, 1))
        print(
            f"| {name} | {theirs_s:.3f} s | {ours_s:.3f} s | {statistics.median(ratios):.2f} | "
            f"{min(ratios):.2f} to {max(ratios):.2f} | {statistics.median(on_processor):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
