"""Reading, recording and profiling GGUF files, and the life of their servers, against a stand-in for llama-server."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import fake_llama_server as fake
import pytest
from fake_machine import PROMPTS, machine_fixture, write_model  # noqa: F401

import simlab
from simlab.engines.llamacpp.build import Build
from simlab.engines.llamacpp.gguf import Gguf
from simlab.engines.profiling import from_server


def test_the_profile_finds_the_servers_own_times(machine):
    profile = simlab.profile_gguf(machine.target, machine.drafter, llamacpp=machine.folder, repeats=2)
    assert profile.draft_ms == pytest.approx(fake.DRAFT_MS) and profile.spread["repeats"] == pytest.approx(0, abs=1e-9)
    for width in (1, 2, 6, 7, 17, 65):
        assert profile.verify(width) == pytest.approx(fake.verify_ms(width))
        assert profile.catchup(width) == pytest.approx(fake.catchup_ms(width) + fake.FIXED_MS)
    models = [start["flags"]["-m"] == str(machine.target) for start in machine.starts[1:]]
    assert models == [True, True, False] * 2  # the repeats are interleaved


@pytest.mark.parametrize(("beyond_ms", "repeats", "kept_ms"), [(3, 1, 3), (-3, 1, 0), (-3, 2, -3)])
def test_one_repeat_cannot_make_a_round_cheaper_than_its_passes(beyond_ms, repeats, kept_ms):
    verify = {1: 20.0, 2: 22.0, 4: 26.0}
    rounds = {width: [verify[width] + 5 + (width - 1) * 2 + beyond_ms] for width in (2, 4)}
    repeat = SimpleNamespace(catchup={1: [5], 4: [5]}, draft={1: [2]}, modelled=rounds, draft_prefill_token_ms=0)
    found = from_server._drafter_fields([repeat] * repeats, verify)
    assert (found["draft_ms"], found["catchup_ms"][4]) == pytest.approx((2, 5 + kept_ms))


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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_server_outlives_simlab_and_torch_is_not_needed(machine, stop):
    if stop == signal.SIGKILL and sys.platform != "linux":
        pytest.skip("only Linux ties a child to its parent")
    script = "import signal, sys; sys.modules['torch'] = None; from simlab.__main__ import main; "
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
