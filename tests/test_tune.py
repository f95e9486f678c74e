"""GGUF files and `tune`, against a stand-in server whose times are known, and which fails on demand."""

import json
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import fake_llama_server as fake
import gguf
import numpy as np
import pandas as pd
import pytest

import simlab
from simlab.engines.llamacpp.build import Build
from simlab.engines.llamacpp.gguf import Gguf
from simlab.engines.llamacpp.models import Models
from simlab.recording.from_gguf import Workload
from simlab.recording.plan import Item
from simlab.tuning import stages, timing
from simlab.tuning.timing import Stopwatch
from simlab.tuning.verdict import decide, with_expected

PROMPTS = [
    f"Question {number}: what of {word}?"
    for number, word in enumerate(["ab", "cd", "ef", "gh", "ij", "kl", "mn", "op"])
]
SMALL = {"max_new_tokens": 40, "repeats": 1}


def write_model(path, architecture="llama", vocab_size=256, mtp=0):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_token_list([f"t{index}" for index in range(vocab_size)])
    writer.add_token_scores([0.5] * vocab_size)
    writer.add_uint32(f"{architecture}.nextn_predict_layers", mtp)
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
        watch = Stopwatch(Models(self.target, drafter, self.folder), Workload(SMALL["max_new_tokens"]))
        return {name: found.speedup for name, found in watch.compare(settings, items, 1)[0].items()}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    found = Machine(tmp_path)
    monkeypatch.setenv("FAKE_LOG", str(found.log))
    monkeypatch.setattr(stages, "_REPORT_SECONDS", 10**9)  # tests/test_tune_server.py makes one
    yield found
    assert not found.running


def test_the_profile_finds_the_servers_own_times(machine):
    profile = simlab.profile_gguf(machine.target, machine.drafter, llamacpp=machine.folder, repeats=2)
    assert profile.draft_ms == pytest.approx(fake.DRAFT_MS) and profile.spread["repeats"] == pytest.approx(0, abs=1e-9)
    for width in (1, 2, 6, 7, 17, 65):
        assert profile.verify(width) == pytest.approx(fake.verify_ms(width))
        assert profile.catchup(width) == pytest.approx(fake.catchup_ms(width) + fake.FIXED_MS)
    models = [start["flags"]["-m"] == str(machine.target) for start in machine.starts[1:]]
    assert models == [True, True, False] * 2  # the repeats are interleaved


def test_tune_predicts_the_clock_and_picks_the_best_of_a_grid(machine):
    result = machine.tune(machine.drafter, depth=8)
    assert result.speculate and not {*result.chosen_on} & {*result.timed_on} and len(result.timed_on) == 4
    timed = result.timed.dropna(subset="policy")
    assert len(timed) >= 3 and (timed["same_outputs"] == 4).all()
    assert timed["measured_speedup"].tolist() == pytest.approx(timed["predicted_speedup"].tolist(), rel=1e-4)
    assert timed[["drafted", "accepted"]].values.tolist() == timed[["predicted_drafted", "predicted_accepted"]].values.tolist()  # fmt: skip
    assert "ngram" not in result.settings  # this text never repeats, so n-grams add nothing to the model
    models = Models(machine.target, machine.drafter, machine.folder)
    grid = [models.settings_at(k, p_min) for k in (2, 3, 5, 8) for p_min in (0, 0.5)]
    found = machine.speedups(machine.drafter, [result.settings, *grid], result.chosen_on + result.timed_on)
    assert found[result.settings] >= 0.99 * max(found.values())
    assert result.expected_speedup == pytest.approx(found[result.settings], rel=1e-3)
    out = machine.folder / "out"
    assert {str(machine.drafter), str(machine.folder / "llama-server")} <= {*shlex.split(result.command)}
    assert not (out / "tune.partial").exists()
    assert json.loads((out / "tune.json").read_text())["settings"] == result.settings
    assert simlab.recommend(out / "trace.parquet", out / "profile.toml", "llamacpp").speculate


def test_a_run_stopped_late_goes_on_and_a_finished_one_is_replaced(machine, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stopwatch, "compare", interrupt)
        machine.tune(None, limit=4)
    starts = len(machine.starts)
    monkeypatch.setattr(stages, "_REPORT_SECONDS", 0)
    first = machine.tune(None, limit=4)
    assert len(machine.starts) - starts == 1 + len(first.timed)  # one to tokenise, and none to profile
    assert "<title>target.gguf with n-gram drafting</title>" in first.report.read_text() and not first.speculate
    assert " on llama-server" in first.report.read_text()
    monkeypatch.setattr(stages, "_REPORT_SECONDS", 10**9)
    assert len(machine.tune(None, limit=2).timed_on) == 1
    assert len(simlab.load_trace(machine.folder / "out" / "trace.parquet")) == 2


def test_where_nothing_pays_it_says_why(machine, monkeypatch, run):
    monkeypatch.setenv("FAKE_FAULT", "steep")
    result = run.json(*machine.command, "--max-new-tokens", 24, "--depth", 3, "--repeats", 1)
    assert (result["speculate"], result["predicted_speedup"], result["measured_speedup"]) == (False, 1, 1)
    assert result["settings"].startswith("# Do not") and "plain ones" in result["reason"]
    assert result["timed"][-1]["measured_speedup"] < 0.7


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_a_head_is_fitted_from_a_few_runs(machine, kind):
    head = write_model(machine.folder / "head.gguf", "eagle3") if kind == "eagle3" else "mtp"
    write_model(machine.target, mtp=1)
    result = machine.tune(head)
    assert result.speculate and f"--spec-type draft-{kind}" in result.settings and len(machine.starts) < 20
    assert ("-md" in result.settings) == (kind == "eagle3")
    grid = [Models(machine.target, head, machine.folder).settings_at(k) for k in range(1, 8)]
    found = machine.speedups(head, [result.settings, *grid], result.chosen_on + result.timed_on)
    assert found[result.settings] >= 0.97 * max(found.values())
    with pytest.raises(simlab.SimlabError, match="is a head"):
        simlab.record(machine.target, head, PROMPTS, llamacpp=machine.folder)


def test_the_users_flags_pass_through_and_servers_listen_on_loopback(machine, monkeypatch, run):
    monkeypatch.setenv("LLAMA_ARG_HOST", "elsewhere")
    monkeypatch.setenv("LLAMA_ARG_SPEC_TYPE", "ngram-simple")
    monkeypatch.setenv("LLAMA_ARG_THREADS", "3")
    command = ["record", *machine.pair, "--prompts", "prompts.txt", "--limit", 1, "--max-new-tokens", 5, "--out", "t"]
    run(*command, "-ngl", 99, "-t", -1, "--", "-ngld", 5, "--lora", "my own.gguf")
    _, target, drafter = (start["flags"] for start in machine.starts)
    assert {"-ngl": "99", "-t": "-1", "--lora": "my own.gguf", "-np": "1"}.items() <= target.items()
    assert (drafter["-ngl"], drafter["-t"]) == ("5", "-1") and "--lora" not in drafter
    assert all(
        x["flags"]["--host"] == "127.0.0.1" and x["environment"] == ["LLAMA_ARG_THREADS"] for x in machine.starts
    )
    for flags, message in {
        "-- --host elsewhere": "this machine alone",
        "-- --draft-p-min 0.5": "speculative flags itself",
        "-- --ctx_sise 9": "Did you mean '--ctx-size'",
        "-- --draft-max 4": "has no flag",
        "--dtype float32": "--dtype does not go with GGUF",
        "-c 20": "Give a larger -c",
    }.items():
        assert message in run.error(*command, *flags.split())
    assert "GGUF files alone" in run.error("record", "--target", "gpt2", "--out", "t", "-ngl", 9)
    assert "ends in .gguf" in run.error("record", "--target", "gpt2", "--drafter", machine.drafter, *command[7:])


@pytest.mark.parametrize(
    "fault, message",
    [
        ("memory", "ran out of memory. Lower -c or -ngl"),
        ("killed", "died. It was killed"),
        ("mismatch", "vocabs are not compatible"),
        ("old", "too old"),
    ],
)
def test_a_failure_names_its_cause(machine, monkeypatch, run, fault, message):
    monkeypatch.setenv("FAKE_FAULT", fault)
    assert message in run.error(*machine.command)


def test_a_missing_program_or_drafter_is_named(machine, tmp_path):
    with pytest.raises(simlab.SimlabError, match="no llama-server in"):
        Build(tmp_path / "nowhere")
    with pytest.raises(simlab.SimlabError, match="has no draft-dflash"):
        machine.tune(write_model(tmp_path / "head.gguf", "dflash"))
    with pytest.raises(simlab.SimlabError, match="holds no MTP layers"):
        machine.tune("mtp")
    assert not machine.starts


def test_finished_work_is_kept_when_the_server_dies(machine, monkeypatch):
    def record(name):
        found = simlab.record(machine.target, machine.drafter, PROMPTS[:4], out=machine.folder / name, **options)
        return list(found.requests())

    options = {"llamacpp": machine.folder, "max_new_tokens": 12, "depth": 3}
    whole = record("whole")
    with monkeypatch.context() as patch, pytest.raises(simlab.SimlabError, match="died"):
        patch.setenv("FAKE_FAULT", "killed")
        record("broken")
    with pytest.warns(simlab.SimlabWarning, match="Resuming: 2 of 4"):
        assert record("broken") == whole


def test_the_time_is_bounded_and_a_second_run_goes_on(machine, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(simlab.SimlabError, match="more --minutes"):
        patch.setenv("FAKE_FAULT", "hang")
        machine.tune(machine.drafter, minutes=0.15, depth=3)
    assert not machine.running
    monkeypatch.setattr(stages, "_ENDS", dict.fromkeys(stages._ENDS, 0))  # every stage is late
    with pytest.warns(simlab.SimlabWarning, match="Resuming"):
        result = machine.tune(machine.drafter, depth=3, repeats=3)
    assert (result.repeats, len(result.timed_on), len(result.chosen_on)) == (1, 1, 1)
    assert sum("--minutes allows more" in note for note in result.notes) == 3  # prompts, stacks, repeats


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_server_outlives_simlab_and_torch_is_not_needed(machine, stop):
    if stop == signal.SIGKILL and sys.platform != "linux":
        pytest.skip("only Linux ties a child to its parent")
    script = "import signal, sys; sys.modules['torch'] = None; from simlab.cli import main; "
    script += (
        "signal.signal(signal.SIGINT, signal.default_int_handler); signal.signal(signal.SIGHUP, signal.SIG_DFL); main()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, *map(str, machine.command)],
        env=os.environ | {"FAKE_FAULT": "hang"},
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        while not (machine.folder / "hanging").exists():
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.05)
        child.send_signal(stop)
        assert "Traceback" not in child.communicate()[1]
    for _ in range(200):
        time.sleep(0.05 * bool(machine.running))
        if not machine.running:
            break
    assert len(list((machine.folder / "out" / "tune.partial").glob("output-*"))) == 2


def test_a_files_keys_are_read_and_a_damaged_one_is_refused(tmp_path):
    data = write_model(tmp_path / "a.gguf", "qwen35", 300, mtp=1).read_bytes()
    found, chooser = Gguf.read(tmp_path / "a.gguf"), random.Random(0)
    assert (found.architecture, found.vocab_size, found.eos, found.has_mtp) == ("qwen35", 300, [2], True)
    for size in range(0, len(data) - 40, 37):
        Path(tmp_path / "b.gguf").write_bytes(data[:size])
        with pytest.raises(simlab.SimlabError, match="no GGUF file|cut short"):
            Gguf.read(tmp_path / "b.gguf")
    refused = 0
    for _ in range(300):
        at = chooser.randrange(160)
        Path(tmp_path / "b.gguf").write_bytes(data[:at] + chooser.randbytes(1) + data[at + 1 :])
        try:
            Gguf.read(tmp_path / "b.gguf")
        except simlab.SimlabError:
            refused += 1
    assert refused > 50


def test_a_repeat_with_a_longer_text_is_not_taken_for_a_slower_one():
    """Plain decoding takes 20 ms a token, and the setting 10. One request has no token to time in some repeats."""
    lengths = [[(41, 1), (11, 1)], [(41, 1), (41, 21)], [(41, 1), (41, 1)]]  # by repeat, setting and request
    totals = [
        [[[tokens, 0, 0, (tokens - 1) * ms, 1] for tokens in own] for own, ms in zip(repeat, (20, 10))]
        for repeat in lengths
    ]
    found = timing._measured(["", "setting"], np.array(totals, float))["setting"]
    assert (found.speedup, found.tok_s, found.noise, found.same_outputs) == pytest.approx((2, 100, 0, 2))


def verdict(*rows, drafted=9):
    columns = ["settings", "estimate", "predicted_speedup", "measured_speedup", "noise"]
    timed = pd.DataFrame([("", 1, 1, 1, 0), *rows], columns=columns).astype(dict.fromkeys(columns[1:], float))
    return decide(
        with_expected(timed.assign(kind="a kind", policy="static", drafted=drafted), 1 / 3),
        pd.DataFrame({"kind": []}),
        [],
    )


def test_the_verdict_trusts_neither_a_few_prompts_nor_a_belied_prediction():
    assert verdict(("suits the few", 1.1, 1.6, 1.6, 0.01), ("steady", 1.5, 1.5, 1.5, 0.01)).settings == "steady"
    belied = verdict(("belied", 2.0, 2.0, 1.2, 0.01), ("steady", 1.4, 1.4, 1.4, 0.01))
    assert belied.settings == "steady" and "against 2.00x predicted" in belied.notes[0]
    assert not verdict(("noisy", 1.1, 1.1, 1.08, 0.12)).speculate
    assert not verdict(("lucky", 1.0, 1.0, 1.3, 0.01), drafted=0).speculate
    assert not verdict(("lost when timed", 1.5, 0.95, 0.95, 0.01)).speculate
    untimed = verdict(("untimed", 1.3, 1.4, None, None))
    assert untimed.speculate and untimed.measured_speedup is None and "ran out" in untimed.reason
