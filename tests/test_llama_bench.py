"""llama-bench's results, among whatever else was printed or pasted."""

import json

import pandas as pd
import pytest
from conftest import DATA

import simlab
from simlab import SimlabError

INPUTS = DATA / "inputs"


def timings(path):
    profile = simlab.profile_from_bench(path, draft_ms=1)
    return round(profile.target_ms, 2), profile.verify_ms


ROWS = json.loads((INPUTS / "bench-under-stderr.json").read_text().partition("\n")[2])
STDERR = (
    'ggml_vulkan: 0 = Radeon (RADV) | uma: 1 | fp16: 1 | warp size: 64\n  Device 0: "A, B", compute {8.6}, VMM: yes\n'
)
HEADER = "| model | test | t/s |\n|---|---:|---:|\n"
TG, PP = "| m | tg128 | 50.00 ± 1.00 |\n", "| m | pp4 | 160.00 ± 1.00 |\n"
CSV = (
    pd.DataFrame(ROWS)
    .assign(backends="CUDA", n_threads=8, flash_attn=0, n_depth=0)
    .to_csv(index=False)
    .splitlines(keepends=True)
)


@pytest.mark.parametrize(
    "text",
    [
        (INPUTS / "bench-under-stderr.json").read_text(),
        f"$ llama-bench -o json\n{json.dumps(ROWS)}\nbuild: 1234\n",
        f"[\n{STDERR}{json.dumps(ROWS[0], indent=2)}{STDERR},\n{json.dumps(ROWS[1], indent=2)}\n]\n",
        f"{STDERR}{json.dumps(ROWS[0])}\n{STDERR}{json.dumps(ROWS[1])}\n",
        f"Here it is:\n```json\n{json.dumps(ROWS, indent=2)}\n```\n",
        f"{STDERR * 40}{CSV[0]}{CSV[1]}{STDERR}{CSV[2]}build: 1234\n",
        f"{STDERR}{HEADER}{STDERR}{TG}\n{STDERR}{PP}\nbuild: 1234\n",
        f"{HEADER}{TG}{PP}| before | kind | after |\n|---|---|---|\n| m | tg128 | 99 |\n",
        f"{HEADER}{TG}{PP}+------+\n| NVIDIA-SMI 550 | CUDA 12.4 | N/A |\n",
        f"{HEADER}{TG}\n| a | b |\n|-|-|\n| 1 | 2 |\n\n{HEADER}{PP}",
    ],
)
def test_llama_bench_among_other_text(text, write):
    assert timings(write("bench.txt", text)) == (20, {4: 25})


def test_llama_bench_above_another_table():
    assert timings(INPUTS / "llama-bench-then-other-table.md")[0] == 14.29


@pytest.mark.parametrize("text", [STDERR + json.dumps(ROWS, indent=1)[:-20], HEADER + TG + "\n" + PP[:10]])
def test_a_benchmark_that_is_cut_short_is_refused(text, write):
    with pytest.raises(SimlabError, match="cut short|2 cells"):
        timings(write("bench.txt", text))
