"""GGUF files that hold no weights, in a folder whose llama-server is the stand-in."""

import json
import shlex
import subprocess
import sys

import fake_llama_server as fake
import gguf
import pytest

import simlab
from simlab.advice.tuning import stages
from simlab.advice.tuning.llamacpp import LlamaCppSetup
from simlab.advice.tuning.timing import Stopwatch
from simlab.engines.llamacpp.models import Models
from simlab.recording.plan import Item
from simlab.recording.workload import Workload

PROMPTS = [
    f"Question {number}: what of {word}?"
    for number, word in enumerate(["ab", "cd", "ef", "gh", "ij", "kl", "mn", "op"])
]
SMALL = {"max_new_tokens": 40, "repeats": 1}


def write_model(path, architecture="llama", vocab_size=256, mtp=0, recurrent=False):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_token_list([f"t{index}" for index in range(vocab_size)])
    writer.add_token_scores([0.5] * vocab_size)
    writer.add_uint32(f"{architecture}.nextn_predict_layers", mtp)
    if recurrent:
        writer.add_ssm_state_size(16)
    writer.add_eos_token_id(2)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


class Machine:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "starts.jsonl"
        self.target, self.drafter = write_model(folder / "target.gguf"), write_model(folder / "my drafter.gguf")
        (folder / "prompts.txt").write_text("\n".join(PROMPTS))
        script = folder / "llama-server"
        script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-S", fake.__file__])} "$@"\n')
        script.chmod(0o755)
        self.pair = ["--target", self.target, "--drafter", self.drafter, "--llamacpp", folder]
        self.command = ["tune", *self.pair, "--prompts", folder / "prompts.txt", "--out", folder / "out"]

    @property
    def starts(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()] if self.log.exists() else []

    @property
    def running(self):
        pids = ",".join(str(start["pid"]) for start in self.starts)
        states = subprocess.run(["ps", "-o", "stat=", "-p", pids], capture_output=True, text=True).stdout.split()
        return [state for state in states if not state.startswith("Z")]

    def tune(self, drafter, **options):
        return simlab.tune(
            self.target, drafter, PROMPTS, out=self.folder / "out", llamacpp=self.folder, **SMALL | options
        )

    def speedups(self, drafter, settings, ids):
        items = [Item(str(at + 1), None, list(PROMPTS[at].encode())) for at in (int(name) - 1 for name in ids)]
        watch = Stopwatch(LlamaCppSetup(Models(self.target, drafter, self.folder), Workload(SMALL["max_new_tokens"])))
        return {name: found.speedup for name, found in watch.compare(settings, items, 1)[0].items()}


@pytest.fixture(name="machine")
def machine_fixture(tmp_path, monkeypatch):
    found = Machine(tmp_path)
    monkeypatch.setenv("FAKE_LOG", str(found.log))
    monkeypatch.setattr(stages, "_REPORT_SECONDS", 10**9)  # tests/test_tune_server.py makes one
    yield found
    assert not found.running
