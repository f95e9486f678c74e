"""Damaged input gets a result or a message, never a crash."""

import contextlib
import json
import random
import re

import pyarrow as pa
import pytest
from fuzzing import (
    CALIBRATION,
    MIXTURE,
    STORED,
    TIMES,
    as_parquet,
    damaged,
    gguf_header,
    groups,
    read_config,
    read_gguf,
    read_imported,
    seeds_of,
)
from fuzzing_servers import URL, answering
from local_servers import Simulated
from pyarrow import parquet

import simlab
from simlab.engines.counters import scrapes_in
from simlab.engines.remote.client import Client
from simlab.policies.specs import parse_grid

HUGE = b"9" * 5000
SLOW = ("servers", "advice", "names")


def read_spec(path):
    return parse_grid(path.read_text())


@pytest.mark.parametrize(
    ("read", "content"),
    [
        (read_spec, b"m\0y.py:Name"),
        (simlab.load_profile, b"target_ms = " + HUGE),
        (simlab.load_experiment, b'{"simlab_report": 1, "inputs": 1.5}'),
        (simlab.load_experiment, b'{"simlab_report": 1, "inputs": {}, "experiment": {"traces": "' + HUGE + b'"}}'),
        (simlab.read_runs, b"statistics draft: #gen drafts = " + HUGE + b", #gen tokens = 3, #acc tokens = 1"),
        (
            simlab.read_runs,
            b"Speculative metrics: speculative tokens: " + HUGE + b", draft tokens: 3, Number of emitted tokens: 1",
        ),
        (simlab.load_profile, b"[batch" + b".a" * 2000 + b"]"),
        (simlab.import_logs, b"\x80\x04}r\xff\xff\xff\x7f."),  # a pickle whose memo would take gigabytes
        (simlab.read_runs, b"k,tok_s,acceptance_rate\n2,1e-320,0.7\n"),  # a token's time was infinite
        (read_gguf, gguf_header().replace(b"eos_token_id\x04", b"eos_token_id\x06")),  # an id that is no whole number
    ],
    ids=lambda value: "",
)
def test_what_fuzzing_has_found(write, read, content):
    with pytest.raises(simlab.SimlabError):
        read(write("input.json", content))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_speed_of_almost_nothing_gives_no_time(write):
    line = "Decode batch, #running-req: 1, accept len: 2.0, gen throughput (token/s): 1e-320"
    assert [run.token_ms for run in simlab.read_runs(write("a.log", line), 3)] == [None]


@pytest.mark.parametrize(
    ("dialect", "damage", "message"),
    [
        ("vllm", {"num_spec_tokens": 10**9}, "simlab takes 1 to 1,024"),
        ("vllm", {"num_draft_tokens": -1}, "no usable"),
        ("vllm", {"num_spec_steps": True}, "no usable"),
        ("sglang", {"speculative_num_draft_tokens": 1}, "drafts of 0 tokens"),
        ("sglang", {"speculative_eagle_topk": "many"}, "no usable"),
    ],
)
def test_a_servers_impossible_counts(dialect, damage, message):
    with Simulated(dialect, "eagle3") as server, pytest.raises(simlab.SimlabError, match=message):
        server.settings = damage
        simlab.record(server.url, "served", ["Why?"], method="eagle3", max_new_tokens=8)


def test_a_server_that_ignores_the_budget():
    reply = {"choices": [{"token_ids": [97] * 500, "finish_reason": "length"}]}
    with Simulated() as server, pytest.raises(simlab.SimlabError, match="asked for 8 tokens, and gave 500"):
        server.fault = lambda request, body: (200, reply) if "completions" in request.path else None
        simlab.record(server.url, prompts=["Why?"], max_new_tokens=8)


def test_a_stream_with_no_line_end_meets_the_limit(monkeypatch):
    monkeypatch.setattr("simlab.engines.remote.client.MAX_REPLY_BYTES", 2**20)
    with answering(lambda *_: (200, "data: " + "9" * 2**21)), pytest.raises(simlab.SimlabError, match="over 1 MiB"):
        list(Client(URL).events("/generate"))


def test_an_output_of_endless_length_is_not_read_as_one(write):
    runs = simlab.read_runs(write("t.csv", f"k,latency_ms,output tokens\n0,40,{'9' * 400}\n2,30,100\n"))
    assert [run.output_tokens for run in runs] == [None, 100]


def test_a_page_counts_past_ten_billion():
    [page] = scrapes_in('vllm:prompt_tokens_total{engine="0"} 1.25e+010', URL, "vllm")
    assert page.total("prompt_tokens") == 1.25e10


def test_a_config_with_its_numbers_as_text(write):
    as_text = re.sub(r"(?<=[ \[])(\d+)", r'"\1"', json.dumps(MIXTURE))
    found = read_config(write("a/config.json", f"```json\n{as_text}\n```"))
    assert found.verify_ms == read_config(write("b/config.json", json.dumps(MIXTURE))).verify_ms


def test_a_prompts_number_may_have_a_point(write):
    rows = [CALIBRATION[0], CALIBRATION[1] | {"prompt_idx": 0.0}]
    assert [facts["requests"] for facts in read_imported(write("log.jsonl", rows))] == [1]


@pytest.mark.parametrize("extra", ["x", "[]", '{"rounds": 1}', '{"rounds": [{"drafted": 9, "accepted": 9}]}'])
def test_a_native_trace_whose_other_keys_are_damaged(tmp_path, extra):
    table = parquet.read_table(STORED / "vllm-rounds.parquet")
    parquet.write_table(table.set_column(table.num_columns - 1, "extra", [[extra]]), tmp_path / "t.parquet")
    with pytest.raises(simlab.SimlabError, match="row 1.*column 'extra'"):
        simlab.replay(tmp_path / "t.parquet", "confidence", **TIMES)


@pytest.mark.parametrize("column", ["id", "group", "extra"])
def test_a_native_trace_whose_text_is_not_utf8(tmp_path, column):
    table = parquet.read_table(STORED / "vllm-rounds.parquet")
    damaged_text = pa.array([b"\xff"] * len(table)).view(pa.string())
    table = table.set_column(table.column_names.index(column), column, damaged_text)
    parquet.write_table(table, tmp_path / "t.parquet")
    with pytest.raises(simlab.SimlabError, match="t.parquet.*UTF8"):
        simlab.trace_info(tmp_path / "t.parquet")


def test_a_native_trace_with_no_id(tmp_path):
    table = parquet.read_table(STORED / "tokens.parquet")
    parquet.write_table(table.set_column(0, "id", pa.nulls(len(table), pa.string())), tmp_path / "t.parquet")
    with pytest.raises(simlab.SimlabError, match="row 1: no 'id'"):
        simlab.merge_traces([tmp_path / "t.parquet"])


def test_a_headers_further_keys_of_the_wrong_type():
    stored = simlab.load_trace(STORED / "vllm-rounds.parquet")
    trace = simlab.Trace.from_requests(stored.header.fields() | {"longest_draft": "3?", "shard": 1}, stored.requests())
    assert trace.header.get("longest_draft_note") == "3?" and simlab.replay(trace, "static:k=2", **TIMES).speedup > 1
    with pytest.raises(simlab.SimlabError, match="'shard' needs"):
        simlab.merge_traces([trace])


def test_a_damaged_parquet_footer_never_brings_the_process_down(write):
    content, refused = as_parquet(CALIBRATION), 0
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    for at in (at for at in range(footer, len(content)) if content[at : at + 2] == b"\x15\x0c"):  # each type of text
        with contextlib.suppress(simlab.SimlabError):
            refused += 1
            simlab.import_logs(write("log.parquet", content[: at + 1] + b"\0" + content[at + 2 :]))
            refused -= 1
    assert refused


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("group", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in groups()])
def test_seeded_damage(write, group):
    if group == "chats":
        pytest.importorskip("tokenizers")
    seeds, chance, refused = seeds_of(group), random.Random(0), 0
    for seed in seeds:
        seed.read(write(seed.name, seed.content))
    for _ in range(150):
        seed = chance.choice(seeds)
        try:
            seed.read(write(seed.name, damaged(seed, chance, chance.choice(seeds))))
        except simlab.SimlabError:
            refused += 1
    assert 0 < refused < 150
