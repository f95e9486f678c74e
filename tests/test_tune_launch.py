"""`tune --launch`, against a stand-in engine whose times are known."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time

import pytest
import timed_engine as fake
from fake_clock import clock_fixture  # noqa: F401

import simlab
from simlab.advice.tuning import launched, stages
from simlab.engines.remote.launch import Launch
from simlab.simulation.sweeps.as_timed import draft_length

PROMPTS = [f"Question {number}: what of {'so and ' * (number % 3)}{number * 77}?" for number in range(10)]


class Machine:
    def __init__(self, folder):
        self.log, self.out = folder / "starts.jsonl", folder / "out"

    def launch(self, engine="vllm"):
        return shlex.join([sys.executable, "-S", fake.__file__, engine])

    def tune(self, drafter, engine="vllm", more="", **options):
        options = {"prompts": PROMPTS, "max_new_tokens": 40, "repeats": 1, "depth": 6, "engine": engine} | options
        return simlab.tune(None, drafter, out=self.out, launch=f"{self.launch(engine)} {more}", **options)

    @property
    def starts(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()] if self.log.exists() else []

    def is_clear(self):
        """A killed process may take a moment to go."""
        pids = ",".join(str(pid) for start in self.starts for pid in start["pids"])
        for _ in range(200):
            states = subprocess.run(["ps", "-o", "stat=", "-p", pids], capture_output=True, text=True).stdout.split()
            if all(state.startswith("Z") for state in states):
                return True
            time.sleep(0.05)
        return False


@pytest.fixture
def machine(tmp_path, monkeypatch, clock):
    found = Machine(tmp_path)
    monkeypatch.setenv("FAKE_LOG", str(found.log))
    monkeypatch.setattr(stages, "_REPORT_SECONDS", 10**9)
    monkeypatch.setattr(launched, "_PROFILE_REPEATS", 1)
    yield found
    assert found.is_clear()


def true_speedups(load, longest=6):
    """Decode every prompt at each length, with no part of simlab."""

    def total_ms(k):
        engine = fake.Engine("vllm", "draft_model", k)
        engine.server_close()
        return sum(step[1] for text in PROMPTS for step in engine.decode(list(text.encode()), 40, k, load, True)[1:])

    return {k: total_ms(0) / total_ms(k) for k in range(1, longest + 1)}


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "load"), [("vllm", 1), ("vllm", 12), ("sglang", 4)])
def test_tune_predicts_the_clock_and_picks_the_best_length_for_the_load(machine, engine, load):
    result, truth = machine.tune("small", engine, concurrency=load), true_speedups(load)
    assert result.speculate and truth[draft_length(result.settings)] >= 0.98 * max(truth.values())
    assert result.expected_speedup == pytest.approx(truth[draft_length(result.settings)], rel=0.03)
    timed = result.timed.dropna(subset="policy")
    assert len(timed) >= 3 and (timed["same_outputs"] == len(result.timed_on)).all()
    assert timed["measured_speedup"].tolist() == pytest.approx(timed["predicted_speedup"].tolist(), rel=0.015)
    assert result.command == f"{machine.launch(engine)} {result.settings}" and "small" in result.settings
    assert {start["host"] for start in machine.starts} == {"127.0.0.1"} and not (machine.out / "tune.partial").exists()
    assert simlab.recommend(machine.out / "trace.parquet", machine.out / "profile.toml", engine).speculate


@pytest.mark.slow
def test_the_command_takes_several_drafters_and_keeps_its_keys(machine, run, write, monkeypatch, no_figures):
    monkeypatch.setattr(stages, "_REPORT_SECONDS", 0)
    command = [
        "tune",
        "--engine",
        "vllm",
        "--launch",
        machine.launch(),
        "--prompts",
        write("p.txt", "\n".join(PROMPTS)),
    ]
    sizes = ["--max-new-tokens", 24, "--repeats", 1, "--depth", 3, "--limit", 4, "--out", machine.out]
    result = run.json(*command, *sizes, "--drafter", "org/Big-EAGLE3", "--drafter", "mtp")
    assert {"speculate", "settings", "predicted_speedup", "measured_speedup", "verdict", "command"} <= result.keys()
    assert {"eagle3", "mtp"} <= {row["kind"] for row in result["timed"]}
    assert result["report"], result["notes"]
    methods = [simlab.load_profile(machine.out / f"profile{number}.toml").method for number in ("", "-2", "-3")]
    assert methods == ["eagle3", "mtp", "ngram"]


@pytest.mark.slow
def test_where_nothing_pays_it_gives_the_engines_own_advice(machine, monkeypatch):
    monkeypatch.setenv("FAKE_TOKEN_MS", "5")
    result = machine.tune("small", concurrency=16, depth=3, limit=4)
    assert not result.speculate and result.settings == "# Do not speculate: leave out the speculative config."


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["mlx", "vllm"])
def test_a_drafter_that_cannot_be_recorded_is_run_at_a_few_lengths(machine, engine, monkeypatch, tmp_path):
    """mlx-lm has no counts of drafts, and an old vLLM has none for a request."""
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({chr(byte): byte for byte in range(128)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setenv("FAKE_FAULT", "old")
    chats = [{"turns": [text, "Why?"]} for text in PROMPTS[:5]]  # mlx-lm takes the later turns as text too.
    result, truth = (
        machine.tune("small", engine, f"--model {shlex.quote(str(tmp_path))}", prompts=chats),
        true_speedups(1),
    )
    assert any(name.endswith("/2") for name in result.timed_on)
    assert result.speculate and truth[draft_length(result.settings)] >= 0.95 * max(truth.values())
    assert "head-not-replayed" in {note.code for note in result.notes}


@pytest.mark.slow
def test_a_failed_start_is_explained_without_the_key_and_finished_work_is_kept(machine, monkeypatch):
    monkeypatch.setenv("FAKE_KEY", "sesame-1234")
    monkeypatch.setenv("FAKE_FAULT", "no draft_model")
    options = {"api_key_env": "FAKE_KEY", "limit": 4, "depth": 2}
    with pytest.raises(simlab.SimlabError, match=r"(?s)stopped as it started.*not supported with the key \[key\]"):
        machine.tune("small", **options)
    monkeypatch.setenv("FAKE_FAULT", "no ngram")
    result = machine.tune("small", **options)
    assert [start["method"] for start in machine.starts[:4]] == [None, "draft_model", "draft_model", "ngram"]
    assert result.speculate and "drafter-left-out" in {note.code for note in result.notes}
    assert not any(b"sesame" in file.read_bytes() for file in machine.out.rglob("*.*"))


@pytest.mark.slow
def test_a_load_that_the_server_would_queue_is_refused(machine):
    with pytest.raises(simlab.SimlabError, match="Lower --concurrency"):
        machine.tune("small", more="--max-num-seqs 4", concurrency=8, limit=2)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, *[signal.SIGKILL] * (sys.platform == "linux")])
def test_the_server_and_its_workers_stop_when_simlab_does(machine, stop):
    command = [sys.executable, "-m", "simlab", "tune", "--engine", "vllm", "--out", machine.out]
    launch = ["--launch", f"cd / && FAKE_FAULT=hang {machine.launch()} \\\n  --model x"]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(
        [*command, *launch], stderr=subprocess.PIPE, env=os.environ, preexec_fn=restore
    ) as simlab_run:
        while not machine.starts and simlab_run.poll() is None:
            time.sleep(0.05)
        simlab_run.send_signal(stop)
        assert b"Traceback" not in simlab_run.communicate()[1]
    assert len(machine.starts) == 1 and machine.is_clear()


def test_a_port_that_is_taken_is_left_alone(machine):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(simlab.SimlabError, match="already listens"):
        machine.tune(None, more=f"--host 0.0.0.0 --port={taken.getsockname()[1]}")
    assert not machine.starts


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("vllm serve m --api-key sesame", "--api-key a value"),
        ("HF_TOKEN=sesame vllm serve m", "HF_TOKEN a value"),
        ("vllm serve m --speculative-config '{}'", "plain server"),
        ("mlx_lm.server --model m --draft-model=d", "Leave out --draft-model"),
        ("vllm serve m | tee log", "pipe"),
        ("vllm serve m &", "foreground"),
        ("docker run -p 8000:8000 image m", "For a container"),
        ("vllm serve 'm", "never closed"),
        ("vllm serve m --port $PORT", "as a number"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(command, cause):
    with pytest.raises(simlab.SimlabError, match=cause) as refusal:
        Launch(command)
    assert "sesame" not in str(refusal.value)


def test_a_launch_is_read_as_a_shell_reads_it():
    launch = Launch('A=1 vllm serve m \\\r\n  --api-key "$KEY" --port 1 --port=81 --x \'{"a": "b|c"}\' > log 2>&1')
    assert (launch.value_of("--port"), launch.value_of("--host")) == ("81", None) and "\n" not in launch.line()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"engine": "vllm"}, "from --launch"),
        ({"launch": "x"}, "go with --engine"),
        ({"engine": "vlm", "launch": "x"}, "Did you mean 'vllm'"),
        ({"engine": "mlx", "launch": "x --model m"}, "needs a draft model"),
        ({"engine": "mlx", "launch": "x --model m", "drafter": "d", "concurrency": 2}, "one request at a time"),
        ({"engine": "sglang", "launch": "x", "drafter": "suffix"}, "no 'suffix' drafter"),
        ({"engine": "vllm", "launch": "x", "drafter": "eagle3"}, "name or folder"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_before_any_start(options, cause, tmp_path):
    with pytest.raises(simlab.SimlabError, match=cause):
        simlab.tune(prompts=PROMPTS, out=tmp_path / "out", **options)


def test_a_drafters_method_is_read_from_its_config_or_its_name():
    heads = fake.Path(fake.__file__).parent / "data" / "heads"
    names = [heads / "eagle3", heads / "dflash2", heads / "target", "RedHatAI/Qwen3-8B-speculator.eagle3", "Lookup"]
    found = [launched._drafting(str(name), None).method for name in names]
    assert found == ["eagle3", "dflash2", "draft_model", "eagle3", "ngram"]
