"""Fuzzes simlab's readers, and prints each kind of fault once: any exception but a SimlabError, and anything slow.

    python benchmarks/fuzz.py [--seconds 120] [--seed 0] [--keep FOLDER] [GROUP...]

Each group runs for that many seconds of the processor's time. Most of it goes to damaged inputs, of which those that end
in a new way are damaged further. The rest goes to long, repetitive inputs, which show a reader whose time grows faster
than its input. The readers, their seeds and the damage are in tests/fuzzing.py. It needs Linux or macOS.
"""

import argparse
import contextlib
import os
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from common import ROOT

import simlab

sys.path.insert(0, str(ROOT / "tests"))
from fuzzing import Seed, damaged, groups, seeds_of, stretched

SLOW_S, STRETCHED_BYTES, STRETCHED_SHARE, MEMORY_BYTES = 2, 150_000, 0.3, 6 * 2**30


class Slow(BaseException):
    """No `except Exception` in a reader catches this."""


def interrupt(*_: object) -> None:
    raise Slow


def place_of(error: BaseException) -> str:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if f"{os.sep}simlab{os.sep}" in frame.filename
    ]
    return f"{Path(frames[-1].filename).relative_to(ROOT)}:{frames[-1].lineno}" if frames else "outside simlab"


def outcome(case: Seed, slow_s: float = SLOW_S) -> tuple[str, str | None]:
    """How reading it ends, and the details if that is a fault."""
    path = Path(case.name).absolute()
    path.write_bytes(case.content)
    try:
        signal.setitimer(signal.ITIMER_PROF, slow_s)
        try:
            result = case.read(path)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except simlab.SimlabError as error:
        return place_of(error), None
    except (Exception, Slow) as error:
        return f"{type(error).__name__} at {place_of(error)}", f"{error!s:.150}"
    return re.sub(r"[^a-z]", "", f"{result!s:.200}"), None


def fuzz(group: str, seconds: float, chance: random.Random, keep: Path) -> int:
    seeds, faults = seeds_of(group), set()
    corpus, seen = list(seeds), {outcome(seed, 120)[0] for seed in seeds}  # which also loads and compiles
    began, runs = time.process_time(), 0
    while (share := (time.process_time() - began) / seconds) < 1:
        seed, stretches = chance.choice(chance.choice([seeds, corpus])), share > 1 - STRETCHED_SHARE
        content = stretched(seed, chance, STRETCHED_BYTES) if stretches else damaged(seed, chance, chance.choice(seeds))
        ending, fault = outcome(case := seed._replace(content=content))
        if fault is not None and ending not in faults:
            faults.add(ending)
            (kept := keep / f"{group}-{len(faults)}-{seed.name}").write_bytes(content)
            print(f"  {ending}: {fault} ({seed.read.__name__}, {kept})", flush=True)
        elif (
            ending not in seen
            and content
            and not stretches
            and not seed.name.endswith(".pickle")
            and len(corpus) < 2000
        ):
            corpus.append(case)
        seen.add(ending)
        runs += 1
    print(f"{group}: {runs:,} inputs, {len(seen):,} endings, {len(faults)} faults", flush=True)
    return len(faults)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(groups()))
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="for the inputs that show a fault; by default a temporary folder")
    args = parser.parse_args()
    keep = (args.keep or Path(tempfile.mkdtemp(prefix="simlab-faults-"))).absolute()
    keep.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGPROF, interrupt)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    warnings.simplefilter("error", RuntimeWarning)  # numpy's, of a division by zero and the like
    # If a library brings the whole process down, the input that did so is left in this folder.
    with tempfile.TemporaryDirectory(dir=keep) as scratch, contextlib.chdir(scratch):
        found = [fuzz(group, args.seconds, random.Random(args.seed), keep) for group in args.groups or groups()]
    sys.exit(any(found))
