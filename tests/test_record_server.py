"""`record --target URL` on real engines' stored replies, on a simulated engine, and under each fault of a server."""

import json
import random
import signal
import subprocess
import sys
import threading
import time
import warnings

import pytest
from conftest import DATA, FLAT
from local_servers import FOLDER, Simulated, Stored, chance

import simlab
from simlab.engines.remote import client
from simlab.engines.remote.server import connect
from simlab.engines.remote.streams import drafter_of

TINY = DATA / "heads" / "target"
# The second prompt's output crosses the end of a cached block. One request at a time, the same requests are sent.
REAL = {"prompts": FOLDER / "prompts.jsonl", "max_new_tokens": 16, "batch_size": 1}
TEXTS = [f"Question {number}{'?' * number}" for number in range(8)]
KEY = "s3cret/key"


@pytest.fixture(autouse=True)
def quick_and_repeatable(monkeypatch):
    monkeypatch.setattr(client, "_BACKOFF_S", 0)
    monkeypatch.setattr(random, "SystemRandom", lambda seeded=random.Random(0): seeded)  # noqa: B008


def steps_of(trace, k):
    """Each request's drafted and accepted tokens in vLLM's steps that draft, with the result's fidelity."""
    result = simlab.replay(trace, f"static:k={k}", engine="vllm", **FLAT)
    rounds = (result.rounds_of(request["id"]).query("drafted > 0") for request in trace.requests())
    return [list(zip(one["drafted"], one["accepted"])) for one in rounds], result.summary["fidelity"]


def check_steps(ours, theirs):
    """An engine also counts what its last step accepts past the output's end."""
    assert ours[:-1] == theirs[:-1] and len(ours) == len(theirs)
    assert not ours or (ours[-1][0] == theirs[-1][0] and ours[-1][1] <= theirs[-1][1])


def notes_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, {item.message.args[0].code for item in caught if item.category is simlab.SimlabWarning}


def drafts(trace):
    return [
        (one["output"], one["text"], one["draft"], {at: branch["draft"] for at, branch in one["branches"].items()})
        for one in trace.requests()
    ]


@pytest.mark.parametrize("method", ["draft_model", "eagle3", "ngram"])
def test_a_served_drafter_replays_a_real_vllms_steps_at_smaller_lengths(method):
    with Stored(f"vllm-{method}") as server:
        trace = simlab.record(server.url, "served", method=method, **REAL)
    assert (trace.header.get("served_k"), trace.header.get("flipped")) == (5, None)
    for k in (2, 3):
        with Stored(f"vllm-{method}-k{k}") as smaller:
            replies = [connect(smaller.url).complete(request["prompt"], 16, False) for request in trace.requests()]
        replayed, fidelity = steps_of(trace, k)
        assert fidelity == "exact" and sum(map(len, replayed)) > 10
        for ours, reply in zip(replayed, replies, strict=True):
            counts = reply.fields["metrics"]["speculative_decoding"]
            check_steps(ours, list(zip(counts["per_step_drafted"] or (), counts["per_step_accepted"] or ())))
    assert (
        f'"method": "{method}"'
        in simlab.recommend(trace, simlab.Profile(target_ms=10, draft_ms=0.01), engine="vllm").settings
    )


def test_two_real_servers_give_the_trace_that_transformers_gave():
    with Stored("vllm-target") as target, Stored("vllm-drafter") as drafter:
        ours = simlab.record(target.url, drafter.url, depth=4, **REAL)
    theirs = simlab.load_trace(FOLDER / "transformers.jsonl")
    assert drafts(ours) == drafts(theirs) and any(branches for *_, branches in drafts(ours))
    assert ours.header.token_text == theirs.header.token_text
    for one, other in zip(ours.requests(), theirs.requests()):
        for signal_name in ("confidence", "top10_mass"):
            assert one[signal_name] == pytest.approx(other[signal_name], abs=1e-4)


def test_a_real_suffix_drafter_is_found_to_remember():
    with Stored("vllm-suffix") as server, pytest.raises(simlab.SimlabError, match="remembers.*--drafter suffix"):
        simlab.record(server.url, "served", **REAL)


def test_llama_servers_own_drafter_is_right_where_a_second_server_says():
    options = {"prompts": ["Name a cat."], "max_new_tokens": 12, "depth": 3}
    with Stored("llamacpp-target") as target, Stored("llamacpp-drafter") as drafter:
        served, pair = (simlab.record(target.url, name, **options) for name in ("served", drafter.url))
    assert (served.header.method, served.header.get("served_k")) == ("draft_model", 3)
    assert pair.header.get("rounds_as") == "llamacpp" and "".join(next(pair.requests())["text"]).count(" ") > 3
    for k in (1, 2, 3):
        ours, theirs = (simlab.replay(one, f"static:k={k}", engine="llamacpp", **FLAT).rounds for one in (served, pair))
        assert ours[["start", "drafted", "accepted"]].equals(theirs[["start", "drafted", "accepted"]])
        assert 0 < ours["accepted"].sum() < ours["drafted"].sum()


def test_mlx_gives_its_own_ids_and_needs_a_tokenizer():
    pytest.importorskip("tokenizers")
    with Stored("mlx") as server:
        with pytest.raises(simlab.SimlabError, match="--tokenizer"):
            simlab.record(server.url, **REAL)
        with pytest.raises(simlab.SimlabError, match="no counts of drafts"):
            simlab.record(server.url, "served", tokenizer=TINY, **REAL)
        trace = simlab.record(server.url, tokenizer=TINY, **REAL)
    assert {body["model"] for body in server.completions} == {"default_model"}
    assert (trace.header.get("server"), trace.header.get("retokenised")) == ("mlx", None)
    theirs = simlab.load_trace(FOLDER / "transformers.jsonl")
    assert [one["output"] for one in trace.requests()] == [one["output"] for one in theirs.requests()]


def test_any_other_server_gives_text_which_is_tokenised_again():
    pytest.importorskip("tokenizers")

    def as_another(request, body):
        if request.path == "/v1/models":
            return 200, {"data": [{"id": name, "owned_by": "library"} for name in ("small", "big:7b")]}
        assert (request.path, body.keys()) == ("/v1/completions", {"model", "prompt", "max_tokens", "temperature"})
        return 200, {"choices": [{"text": " w3 w4", "finish_reason": "stop"}], "usage": {"prompt_tokens": 9}}

    with Simulated() as server:
        server.fault = as_another
        with pytest.raises(simlab.SimlabError, match="small, big:7b.*#NAME"):
            simlab.record(server.url, None, ["w1 w2"], tokenizer=TINY)
        trace, notes = notes_of(lambda: simlab.record(f"{server.url}/v1#big:7b", None, ["w1 w2"], tokenizer=TINY))
    [request] = trace.requests()
    assert (request["prompt"], request["output"], trace.header.get("retokenised")) == ([5, 6], [7, 8, 1], 1)
    assert trace.header.target == server.completions[0]["model"] == "big:7b" and "other-template" in notes


@pytest.mark.slow
def test_a_local_drafter_follows_the_servers_outputs(tmp_path):
    pytest.importorskip("torch")
    with Stored("vllm-target") as server:
        trace = simlab.record(server.url, TINY, depth=3, out=tmp_path / "t.parquet", **REAL)
        with pytest.raises(simlab.SimlabError, match="--drafter served"):
            simlab.record(server.url, DATA / "heads" / "eagle3", **REAL)
    assert simlab.trace_info(trace)["agreement"] == 1 and "entropy" in trace.header.signals  # It is the same model.
    assert trace.header.get("server") == "vllm" and [path.name for path in tmp_path.iterdir()] == ["t.parquet"]


@pytest.mark.parametrize(
    ("dialect", "method", "told", "settings"),
    [
        *(("vllm", method, told, {}) for method in ("draft_model", "eagle3", "ngram") for told in (True, False)),
        ("vllm", "eagle3", True, {"per_step_accepted": None, "per_step_drafted": None}),
        ("sglang", "draft_model", False, {}),
        ("sglang", "eagle3", False, {}),
    ],
)
def test_every_length_replays_as_the_engine_would_run_it(dialect, method, told, settings):
    with Simulated(dialect, method) as server:
        server.settings = settings
        trace = simlab.record(server.url, "served", TEXTS[:5], max_new_tokens=70, method=method if told else None)
    is_known = told or dialect == "sglang"
    for k in (1, 2, 3, 4, *[9] * (method == "draft_model" and is_known)):
        replayed, fidelity = steps_of(trace, k)
        assert fidelity == ("exact" if is_known or k == 4 else "estimated")
        for ours, request in zip(replayed, trace.requests()):
            output, theirs = server.run(request["prompt"], 70, k)
            assert output == request["output"]
            check_steps(ours, theirs)
    if method == "eagle3":
        with pytest.raises(simlab.SimlabError, match="with a longer draft"):
            steps_of(trace, 6)


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_a_second_server_gives_each_branch(dialect):
    with Simulated(dialect) as target, Simulated(dialect, is_draft_model=True) as drafter:
        trace = simlab.record(target.url, drafter.url, TEXTS, max_new_tokens=20, depth=4)
        alone = simlab.record(target.url, None, TEXTS, max_new_tokens=20)
        assert drafts(simlab.record(None, drafter.url, completions=alone, depth=4)) == drafts(trace)
    target.method = "draft_model"
    for request in trace.requests():
        for at, branch in request["branches"].items():
            whole = [request["draft"][int(at)], *branch["draft"]]
            context = request["prompt"] + request["output"][: int(at)]
            assert whole == target.draft(context, max(min(4, 19 - int(at)), 1))
        assert "".join(request["text"]) == bytes(request["output"]).decode().replace("\x02", "<end>")


def test_a_one_pass_head_pays_one_pass_and_its_other_widths_are_estimated():
    with Simulated("sglang", "dflash") as server:
        trace = simlab.record(server.url, "served", TEXTS[:2], max_new_tokens=20)
    own, other = (simlab.replay(trace, f"static:k={k}", engine="sglang", **FLAT) for k in (4, 2))
    assert (own.summary["fidelity"], other.summary["fidelity"]) == ("exact", "estimated")
    assert own.rounds.query("drafted > 0")["passes"].eq(1).all()


def test_flipped_tokens_make_results_estimated_and_add_up_over_shards():
    with Simulated("vllm", "eagle3") as server:
        options = {"max_new_tokens": 40, "method": "eagle3"}
        steady = simlab.record(server.url, "served", TEXTS, **options)
        prompts = [request["prompt"] for request in steady.requests()]
        server.flips = lambda context, prompt: prompt not in prompts and chance(context, "tie") < 0.03
        parts = [simlab.record(server.url, "served", TEXTS, shard=f"{index}/2", **options) for index in range(2)]
    trace = simlab.merge_traces(parts)
    assert trace.header.get("flipped") == sum(len(request.get("flipped", ())) for request in trace.requests()) > 0
    (ours, notes), truth = notes_of(lambda: simlab.replay(trace, "static:k=3", **FLAT)), simlab.replay(steady, "static:k=3", **FLAT)  # fmt: skip
    assert (ours.summary["fidelity"], truth.summary["fidelity"]) == ("estimated", "exact") and "flipped-tokens" in notes
    assert ours.summary["speedup"] == pytest.approx(truth.summary["speedup"], rel=0.05)


def test_saved_responses_are_recorded_without_generating_them(write):
    with Simulated("vllm", "eagle3") as server:
        options = {"max_new_tokens": 60, "method": "eagle3"}
        whole = simlab.record(server.url, "served", TEXTS, **options)
        texts = ["".join(request["text"]) for request in whole.requests()]
        rows = [
            {"prompt": prompt, "completion": text.removesuffix("<end>"), "finish_reason": "stop" * ("<end>" in text)}
            for prompt, text in zip(TEXTS, texts)
        ]
        assert any(row["finish_reason"] for row in rows)
        again = simlab.record(server.url, "served", completions=write("saved.jsonl", rows), **options)
        assert list(again.requests()) == list(whole.requests()) and again.header.eos == [2]
        server.asked.clear()
        assert simlab.record(server.url, completions=whole).header.kind == "tokens" and not server.completions
        others = write("others.jsonl", [row | {"completion": row["completion"][::-1]} for row in rows])
        with pytest.raises(simlab.SimlabError, match="not its greedy outputs"):
            simlab.record(server.url, "served", completions=others, **options)


def test_a_chat_templates_arguments_and_split_characters_pass_through():
    with Simulated() as server:
        server.model = lambda context: "é猫a".encode()[len(context) % 6]
        trace = simlab.record(server.url, None, ["Hi"], max_new_tokens=13, chat_template_kwargs={"think": False})
    [request] = trace.requests()
    assert bytes(request["prompt"]) == b"[user] Hi\x02[assistant] No." and "é猫a" in "".join(request["text"])


@pytest.mark.parametrize(
    ("engine", "settings", "options", "message"),
    [
        ({}, {}, {}, "--per-request-spec-decode-metrics"),
        ({"method": "eagle3"}, {}, {"temperature": 1}, "greedy outputs"),
        ({"method": "eagle3"}, {}, {"method": "suffix"}, "remembers"),
        ({"method": "ngram"}, {}, {"method": "eagle3"}, "drafted 0 tokens"),
        ({"method": "eagle3", "context": 64}, {}, {}, "outgrow the server's context"),
        ({"dialect": "sglang"}, {}, {}, "no drafter"),
        ({"dialect": "sglang", "method": "ngram"}, {}, {}, "remembers"),
        ({"dialect": "sglang", "method": "eagle3"}, {"speculative_eagle_topk": 4}, {}, "trees"),
    ],
)
def test_a_drafter_that_cannot_be_recorded_is_refused(engine, settings, options, message):
    with Simulated(**engine) as server, pytest.raises(simlab.SimlabError, match=message):
        server.settings = settings
        simlab.record(server.url, "served", TEXTS[:2], max_new_tokens=40, **options)


def test_a_drafter_with_another_tokenizer_is_refused_before_anything_is_generated():
    with Simulated() as target, Simulated() as drafter, pytest.raises(simlab.SimlabError, match="different tokenizers"):
        drafter.fault = lambda request, body: request.path == "/tokenize" and (200, {"tokens": [1]})
        simlab.record(target.url, drafter.url, TEXTS)
    assert not target.completions


def test_the_command_says_what_it_sends_and_bounds_its_requests(run, write):
    with Simulated("vllm", "eagle3") as server:
        server.delay_s = 0.01
        command = [
            "record",
            "--target",
            server.url,
            "--prompts",
            write("p.txt", "\n".join(TEXTS)),
            "--out",
            "t.parquet",
        ]
        result = run(*command, "--drafter", "served", "--method", "eagle3", "--max-new-tokens", 4, "--batch-size", 3)
        assert result.stderr.startswith(f"Sending 8 prompts, for up to 4 tokens each, to {server.url}")
        assert server.most_running == 3 and "Drafter: 100%" in result.stderr and "(lengths)" in result.output
        assert "--block-size does not go with a server" in run.error(*command, "--block-size", 4)
        assert "Hugging Face drafter" in run.error(*command, "--keep-top", 4)
        assert "--drafter served" in run.error(*command, "--method", "eagle3")
    assert "server's URL" in run.error("record", "--target", "gpt2", "--drafter", "served", *command[3:])


def after(count, answer, server):
    """Return a fault that gives this answer once the server has had `count` completions."""
    return lambda request, body: "completions" in request.path and len(server.completions) > count and answer


@pytest.mark.parametrize("answer", [(429, "Slow down", {"Retry-After": 0}), (503, "Loading"), "hang up"])
def test_a_passing_fault_is_retried(answer):
    with Simulated() as server:
        whole = list(simlab.record(server.url, None, TEXTS, max_new_tokens=9).requests())
        server.asked.clear()
        server.fault = lambda request, body: "completions" in request.path and len(server.completions) % 2 and answer
        assert list(simlab.record(server.url, None, TEXTS, max_new_tokens=9, batch_size=1).requests()) == whole
        assert len(server.completions) == 2 * len(TEXTS)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((429, "Slow down"), "429.*stayed busy"),
        ((500, {"error": {"message": "EngineCore died"}}), "500.*EngineCore died"),
        ((200, {"error": "out of memory"}), "out of memory"),
        ("hang up", "Is the server running"),
        ((200, '{"choices": [', {"Content-Length": 99}), "Is the server running"),
        ((200, "<html>Sign in</html>"), "other than JSON"),
        ((200, {"choices": [{"text": "a", "finish_reason": "length"}]}), "choices.0.token_ids"),
        ((200, {"choices": [{"token_ids": ["a"], "finish_reason": "length"}]}), "choices.0.token_ids"),
        ((200, {"choices": [{"token_ids": [97], "finish_reason": "abort"}]}), "broke off"),
        ((200, []), "token_ids"),
    ],
)
@pytest.mark.parametrize("count", [3, 30])
def test_a_lasting_fault_is_named_and_the_recording_resumes(answer, message, count, tmp_path):
    options = {"max_new_tokens": 12, "method": "eagle3", "batch_size": 1}
    with Simulated("vllm", "eagle3") as server:
        whole, sent = list(simlab.record(server.url, "served", TEXTS, **options).requests()), len(server.completions)
        server.asked.clear()
        server.fault = after(count, answer, server)
        with pytest.raises(simlab.SimlabError, match=f"{message}.*is kept"):
            simlab.record(server.url, "served", TEXTS, out=tmp_path / "t.parquet", **options)
    with Simulated("vllm", "eagle3") as restarted:
        trace, notes = notes_of(lambda: simlab.record(restarted.url, "served", TEXTS, out=tmp_path / "t.parquet", **options))  # fmt: skip
    assert list(trace.requests()) == whole and "resuming" in notes
    assert len(restarted.completions) <= sent - (2 if count == 3 else 15)


def test_requests_under_way_are_kept_when_another_fails(tmp_path):
    with Simulated() as server, pytest.raises(simlab.SimlabError, match="400"):
        server.delay_s = 0.1
        server.fault = lambda request, body: "completions" in request.path and ord("0") in body["prompt"] and (400, "")
        simlab.record(server.url, None, TEXTS, max_new_tokens=5, batch_size=4, out=tmp_path / "t")
    assert len(list(tmp_path.glob("t.partial/output-*"))) == len(server.completions) - 1 >= 3


def test_a_reply_with_no_probabilities_or_no_counts_is_named():
    bare = 200, {"choices": [{"token_ids": [97, 98], "finish_reason": "length"}]}
    with Simulated("vllm", "eagle3") as target, Simulated() as drafter:
        drafter.fault = after(0, bare, drafter)
        with pytest.raises(simlab.SimlabError, match="top_logprobs"):
            simlab.record(target.url, drafter.url, TEXTS[:1], max_new_tokens=9)
        target.settings = {"num_spec_tokens": None}
        with pytest.raises(simlab.SimlabError, match="num_spec_tokens"):
            simlab.record(target.url, "served", TEXTS[:1])


def test_a_silent_server_and_a_stopped_one_are_named(monkeypatch):
    monkeypatch.setattr(client.Client, "silent_s", 0.05)
    with Simulated() as server, pytest.raises(simlab.SimlabError, match="sent nothing for 0.05 seconds"):
        server.fault = lambda request, body: time.sleep(0.2)
        simlab.record(server.url, None, TEXTS)
    assert len(server.asked) == 2
    with pytest.raises(simlab.SimlabError, match="Is the server running"):
        simlab.record(server.url, None, TEXTS)


def test_no_redirect_and_no_proxy_is_followed(monkeypatch):
    with Simulated() as server, Simulated() as other:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        server.fault = lambda request, body: (307, "", {"Location": other.url + request.path})
        with pytest.raises(simlab.SimlabError, match="follows none"):
            simlab.record(server.url, None, TEXTS)
    assert len(server.asked) == 1 and not other.asked


def test_the_key_reaches_the_server_and_nothing_else(run, write, monkeypatch, tmp_path, caplog):
    def guard(request, body):
        given = request.headers.get("Authorization")
        if given != f"Bearer {KEY}" or len(server.completions) > 3:
            return 401, json.dumps({"error": f"Bad key {given}"}).replace("/", "\\/") + str(given)
        return None

    monkeypatch.setenv("MY_KEY", KEY)
    caplog.set_level("DEBUG")
    with Simulated() as server:
        server.fault = guard
        command = ["record", "--prompts", write("p.txt", "\n".join(TEXTS)), "--out", "t.jsonl", "--batch-size", 1]
        said = [run.error(*command, "--target", server.url, *more) for more in ([], ["--api-key-env", KEY])]
        said.append(run.error(*command, "--target", server.url.replace("//", "//me:s3cret@")))
        assert all("--api-key-env" in text for text in said) and not server.completions
        command += ["--target", server.url, "--api-key-env", "MY_KEY"]
        said += [run.error(*command), *(path.read_text() for path in tmp_path.glob("t.jsonl.partial/*"))]
        assert "[key]" in said[3] and len(said) > 6
        server.fault = lambda request, body: None
        said += [run(*command).output, (tmp_path / "t.jsonl").read_text(), caplog.text]
    assert not any("s3cret" in text for text in said)


def test_a_stream_is_read_as_it_comes_and_one_that_breaks_off_is_refused():
    has_read = threading.Event()

    def slowly(request, body):
        request.send_response(200)
        request.end_headers()
        request.wfile.write(b'data: {"choices": [{"token_ids": [5]}]}\r\n\r\n')
        has_read.wait(5)
        request.wfile.write(b'data: {"choices": [{"token_ids": [%d]}]}\n\n' % (6 * has_read.is_set()))
        return "hang up"

    with Simulated() as server:
        stream, server.fault = connect(server.url).stream([1], 9), slowly
        assert next(stream).tokens == [5]
        has_read.set()
        assert next(stream).tokens == [6]
        with pytest.raises(simlab.SimlabError, match="broke off"):
            next(stream)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_server_and_torch_is_not_needed(write, tmp_path):
    script = "import signal, sys; sys.modules['torch'] = None; from simlab.__main__ import main; "
    script += "signal.signal(signal.SIGINT, signal.default_int_handler); main()"
    hanging, done = threading.Event(), threading.Event()
    with Simulated("vllm", "eagle3") as server:
        server.fault = lambda request, body: len(server.completions) > 20 and (hanging.set() or done.wait(60)) and None
        command = [sys.executable, "-c", script, "record", "--target", server.url, "--drafter", "served"]
        command += ["--method", "eagle3", "--prompts", write("p.txt", "\n".join(TEXTS)), "--out", tmp_path / "t"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
            assert hanging.wait(60)
            child.send_signal(signal.SIGINT)
            assert "Traceback" not in child.communicate(timeout=20)[1]
        done.set()
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "8 of 8 requests have their output" in result.stderr


@pytest.mark.parametrize(
    ("shown", "method", "model"), [(None, "mtp", None), ("big", "mtp", None), ("head", "eagle", "head")]
)
def test_sglangs_eagle_with_no_weights_of_its_own_is_mtp(shown, method, model):
    with Simulated("sglang", "eagle", k=2) as server:
        server.settings = {"speculative_draft_model_path": shown, "model_path": "big"}
        header = simlab.record(server.url, "served", TEXTS[:1], max_new_tokens=4).header
        assert (header.method, header.drafter) == (method, model)
        assert drafter_of(connect(server.url)) == (True, method, model or "", 2)


def test_a_draft_past_a_served_heads_length_needs_another_server_and_no_depth():
    with Simulated("vllm", "eagle3", k=2) as server:
        trace = simlab.record(server.url, "served", TEXTS[:3], method="eagle3", max_new_tokens=20)
    with pytest.raises(simlab.Unanswerable, match="start the server with drafts of") as refusal:
        simlab.replay(trace, "heuristic", **FLAT)
    reason = simlab.recommend(trace, simlab.Profile(target_ms=10, draft_ms=0.01), "vllm").reason
    assert "start the server with drafts of 4" in reason and "--depth" not in f"{reason} {refusal.value}"
