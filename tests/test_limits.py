"""Input past a limit of docs/formats.md is refused before the work starts, and input at the limit is not."""

import json
import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
from conftest import DATA, LIVE, ROOT
from pyarrow import parquet

import simlab
from simlab import SimlabError
from simlab.core import files, limits
from simlab.core.files import unpacking
from simlab.simulation.serving import traffic
from simlab.traces import encode

TIMES = {"draft_ms": 1, "target_ms": 20}
TREES = DATA / "format-1" / "trees"


def test_the_page_gives_every_limit():
    page = (ROOT / "docs" / "formats.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert f"{value:,}" in page or f"{value / 2**20:g} Mi" in page, name


# ---- Trees


@pytest.mark.parametrize(
    "tree", ["topk=65,steps=5", "topk=4,steps=33", "topk=1..64,steps=1..32", "topk=1..99999,steps=2"]
)
def test_a_tree_to_record_is_refused_before_a_model_loads(run, tree):
    command = ["record", "--target", DATA / "heads" / "target", "--drafter", "missing", "--prompts", "missing.txt"]
    assert "limit of" in run.error(*command, "--tree", tree, "--out", "t.parquet")


@pytest.mark.parametrize(("size", "most"), [("topk", 64), ("steps", 32), ("nodes", 1024)])
def test_a_tree_in_a_spec(size, most):
    assert getattr(simlab.parse_policy(f"tree:{size}={most}"), size) == most
    with pytest.raises(SimlabError, match=f"{most}|1,024"):
        simlab.parse_policy(f"tree:{size}={most + 1}")


@pytest.mark.parametrize(
    "trees",
    [[{"topk": 10**6, "steps": 3}], [{"topk": 2, "steps": 33}], [{"topk": k, "steps": s} for k in range(1, 34) for s in (1, 2)]],
)  # fmt: skip
def test_the_trees_that_a_trace_claims(write, tmp_path, trees):
    header, request = map(json.loads, TREES.with_suffix(".jsonl").read_text().splitlines())
    table, header = parquet.read_table(TREES.with_suffix(".parquet")), header | {"trees": trees}
    parquet.write_table(table.replace_schema_metadata({"simlab": json.dumps(header)}), tmp_path / "t.parquet")
    for path in (write("t.jsonl", [header, request]), tmp_path / "t.parquet"):
        with pytest.raises(SimlabError, match="in the header.*limit of"):
            simlab.load_trace(path)


# ---- Load


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"rate": 1, "requests": 10**6 + 1}, "limit of 1,000,000"),
        ({"rate": 1, "seeds": 101}, "limit of 100"),
        ({"rate": range(1, 5002)}, "10,000 rows"),
        ({"rate": [1, 2], "requests": 10**6, "seeds": 51}, "204,000,000 requests"),
        ({"arrivals": np.arange(10**6 + 1)}, "limit of 1,000,000"),
    ],
)
def test_the_requests_of_a_sweep_of_loads(sizes, message):
    with pytest.raises(SimlabError, match=message):
        simlab.sweep_load(LIVE, "static:k=1..2", **sizes, **TIMES)


def test_arrivals_and_the_search_for_a_rate_count_too():
    with pytest.raises(SimlabError, match="300,000,000 requests"):
        simlab.sweep_load(LIVE, "static:k=1..3", arrivals=np.arange(10**6), seeds=100, **TIMES)
    with pytest.raises(SimlabError, match="limit of 200,000,000"):
        simlab.highest_rate(LIVE, "static", within={"p99_latency_ms": 1e4}, requests=10**6, seeds=20, **TIMES)


def test_a_file_of_arrivals_is_not_read_past_the_limit(write, monkeypatch):
    monkeypatch.setattr(traffic, "MAX_LOAD_REQUESTS", 3)
    assert len(simlab.read_arrivals(write("t.txt", "0\n1\n2\n"))) == 3
    with pytest.raises(SimlabError, match="more than 3 arrivals"):
        simlab.read_arrivals(write("t.txt", "0\n1\n2\n3\nno time\n"))


# ---- Unpacked size


@pytest.fixture
def small_floors(monkeypatch):
    for name in ("MAX_UNPACKED_TEXT_BYTES", "MAX_UNPACKED_PARQUET_BYTES"):
        monkeypatch.setattr(unpacking, name, 2**20)


READERS = [simlab.load_trace, simlab.import_logs, simlab.read_prompts, simlab.read_runs, simlab.read_arrivals]


@pytest.mark.parametrize("ending", ["gz", "bz2", "zst", "lz4"])
def test_a_compressed_file_that_unpacks_to_too_much(tmp_path, small_floors, ending):
    with pa.output_stream(path := tmp_path / f"blank.txt.{ending}") as file:
        file.write(b"\n" * 2**23)
    for read in (*READERS, simlab.load_profile):
        with pytest.raises(SimlabError, match="unpacks to over 1 MiB and over 200 times"):
            read(path)


def test_gigabytes_are_refused_at_the_real_limit(write):
    member = pa.compress(b"\n" * 2**24, "zstd", asbytes=True)
    with pytest.raises(SimlabError, match="over 64 MiB"):
        simlab.read_runs(write("log.zst", member * 500))


def test_a_large_file_of_a_usual_ratio_is_read(write, small_floors):
    text = random.Random(0).randbytes(2**20).hex()
    assert files.read_text(write("a.zst", pa.compress(text.encode(), "zstd", asbytes=True))) == text


LONG = "x" * 2**16


@pytest.mark.parametrize(
    ("values", "how"),
    [
        (np.zeros(2**20), {}),
        (np.zeros(2**20), {"use_dictionary": False}),
        (pa.nulls(2**21, pa.int32()), {}),
        ([[0] * 2**19], {}),
        ([LONG] * 100, {}),
        ([[{"content": LONG}] * 100], {}),
        ([LONG] * 100, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
    ids=["runs", "pages", "nulls", "one list", "one text", "one text in one row", "shared beginnings"],
)
def test_a_parquet_table_that_unpacks_to_too_much(tmp_path, small_floors, values, how):
    parquet.write_table(pa.table({"prompt": values}), tmp_path / "p.parquet", compression="zstd", **how)
    with pytest.raises(SimlabError, match="unpacks to over 1 MiB"):
        simlab.read_prompts(tmp_path / "p.parquet")


def test_repeated_texts_are_measured_and_not_guessed(tmp_path, small_floors):
    parquet.write_table(pa.table({"prompt": [LONG, *["Hi"] * 500]}), tmp_path / "p.parquet", compression="zstd")
    assert len(simlab.read_prompts(tmp_path / "p.parquet")) == 501


def test_a_trace_is_limited_by_row_group_and_so_are_its_parts(tmp_path, small_floors, monkeypatch):
    requests = [{"id": number, "prompt": [0] * 2**16, "output": [1]} for number in range(20)]
    with pytest.raises(SimlabError, match="row group 1, unpacks to over 1 MiB"):
        simlab.trace_info(simlab.Trace.from_requests({"kind": "tokens"}, requests))
    monkeypatch.setattr(encode, "GROUP_VALUES", 2**17)
    trace = simlab.Trace.from_requests({"kind": "tokens"}, requests)
    assert [simlab.trace_info(one)["prompt_tokens"] for one in (trace, trace.shuffled())] == [20 * 2**16] * 2


def test_a_pickle_that_repeats_its_own_parts(write, small_floors):
    part = [1]
    for _ in range(60):
        part = [part, part]
    with pytest.raises(SimlabError, match="unpacks past the limit"):
        simlab.import_logs(write("a.pickle", pickle.dumps({"stats_each_round": [{"spec_len": part}]})))


# ---- Other sizes


def test_the_signals_of_a_token():
    header = {"signals": {f"s{index}": 256 for index in range(17)}}
    with pytest.raises(SimlabError, match="4,352 numbers a token"):
        simlab.Trace.from_requests(header, [{"id": 1, "prompt": [1], "output": [2], "draft": [2]}])


def test_the_rows_of_a_sweeps_table(write):
    with pytest.raises(SimlabError, match="line 2002: .* 2,000 rows"):
        simlab.read_runs(write("t.csv", "k,tok_s,acceptance_rate\n" + "2,64,0.7\n" * 2001))


@pytest.mark.parametrize("form", ["{} = 1", "  [{}]", "[[{}]]", "x = {{ y = 1, {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", '"a.b" ', " 'a'"])
def test_a_toml_key_of_too_many_parts_is_refused_before_it_is_parsed(write, monkeypatch, form, part):
    assert files.read_toml(write("near.toml", form.format(".".join([part] * 30))))
    monkeypatch.setattr("tomllib.loads", lambda text: pytest.fail("it was parsed"))
    with pytest.raises(SimlabError, match="limit of 32 levels"):
        files.read_toml(write("past.toml", "z = 1\n" + form.format(".".join([part] * 5000))))
