"""What the benchmarks share."""

import contextlib
import shlex
import subprocess
import sys
import time
import warnings
from pathlib import Path

from simlab.core.notes import SimlabWarning
from simlab.engines.llamacpp.build import Build
from simlab.engines.llamacpp.process import LlamaServer
from simlab.engines.remote.server import LlamaCppServer

ROOT = Path(__file__).resolve().parents[1]
PROMPTS = ROOT / "traces" / "prompts.jsonl"
MEDIUM, SMALL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))

warnings.simplefilter("ignore", SimlabWarning)


def seconds(work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


# A child's peak memory starts at its parent's, so a small process stands in between.
_TIMER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - began, peak / (2**20 if sys.platform == "darwin" else 2**10))
"""


def simlab_process(*arguments) -> tuple[float, float]:
    """The seconds and peak megabytes of one whole `simlab` process."""
    command = [sys.executable, "-c", _TIMER, sys.executable, "-m", "simlab", *map(str, arguments)]
    took_s, peak_mb = map(float, subprocess.check_output(command).split())
    return took_s, peak_mb


@contextlib.contextmanager
def server(binaries: Path, target: Path, flags: str):
    """A llama-server with one slot."""
    with LlamaServer(Build(binaries), target, ["-c", "1024", "-np", "1", *shlex.split(flags)]) as running:
        yield LlamaCppServer(running, {"id": str(target)})
