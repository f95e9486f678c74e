"""The common jobs as whole processes, in this checkout and in another, such as an earlier release's.

    python benchmarks/against_release.py CHECKOUT [--repeats 3] [JOB...]

The two take turns on the same files, in the same environment. Each time is the median of the repeats, and the ratio is
the median of the turns' own ratios. A first turn fills numba's cache and is left out. "first-demo" has an empty cache
of its own each time, as after installing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ROOT, seconds
from importing import MAKERS
from replay import HARDWARE, WIDE_GRID, repeated

TRACE, MILLION = "smollm2-1.7b-135m", 10**6


def grid(folder: Path) -> list:
    return ["sweep", repeated(folder / "1m.parquet", MILLION, 20).path, "--policy", WIDE_GRID, "--hardware", HARDWARE]


# Each job makes its input in a folder, and gives its arguments and the name of its output, if it has one.
JOBS = {
    "replay": lambda folder: (["replay", TRACE, "--policy", "confidence", "--hardware", HARDWARE], None),
    "grid": lambda folder: (grid(folder), "rows.csv"),
    "import-tokens": lambda folder: (["import", MAKERS["tokens"](folder, MILLION)], "trace.parquet"),
    "import-rounds": lambda folder: (["import", MAKERS["csv"](folder, MILLION)], "trace.parquet"),
    "report": lambda folder: (["report", TRACE, "--hardware", HARDWARE], "report"),
    "first-demo": lambda folder: (["demo"], "demo"),
}


def run_s(checkout: Path, arguments: list, out: str | None, cold: bool) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "simlab", *arguments, *(["--out", Path(scratch) / out] if out else [])]
        env = os.environ | {"PYTHONPATH": str(checkout)} | ({"NUMBA_CACHE_DIR": f"{scratch}/cache"} if cold else {})
        return seconds(lambda: subprocess.run(command, cwd=checkout, env=env, capture_output=True, check=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_intermixed_args()
    print("| Job | Theirs | Ours | Ratio | Its range |\n" + "|---" * 5 + "|")
    for name in given.jobs or JOBS:
        cold = name == "first-demo"
        with tempfile.TemporaryDirectory() as folder:
            job = JOBS[name](Path(folder))
            turns = [
                [run_s(checkout, *job, cold) for checkout in (given.checkout, ROOT)]
                for _ in range(given.repeats + (not cold))
            ][-given.repeats :]
        (theirs_s, ours_s), ratios = map(statistics.median, zip(*turns)), [ours / theirs for theirs, ours in turns]
        print(
            f"| {name} | {theirs_s:.2f} s | {ours_s:.2f} s | {statistics.median(ratios):.2f} | "
            f"{min(ratios):.2f} to {max(ratios):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
