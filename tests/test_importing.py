import json
import os
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import A6000, DATA, as_saved

import simlab
from simlab import SimlabError, SimlabWarning

INPUTS = DATA / "inputs"
TABLE = "id,drafted,accepted\na,4,4\nb,4,0\na,4,1\n"


def only(path, **options):
    (trace,) = simlab.import_logs(path, **options).values()
    return trace


def counts(trace):
    return (
        simlab.replay(trace, "recorded", A6000)
        .requests.sort_values("id")[["id", "drafted", "accepted", "tokens"]]
        .to_numpy()
        .tolist()
    )


def test_failfast_logs_give_the_scripts_figures(run):
    run("import", DATA / "failfast", "--out", "ff.parquet")
    expected = {
        4: [(37, 60, 52, 2.37), (35, 52, 48, 2.52), (7, 8, 9, 3.07)],
        10: [(39, 90, 48, 2.47), (8, 10, 9, 4.17)],
    }
    for k, rows in expected.items():
        result = run.json("replay", f"ff-ar_None_sf_{k}.parquet", "--policy", "recorded", "--hardware", A6000)
        assert [
            (r["accepted"], r["drafted"], r["tokens"], round(r["speedup"], 2)) for r in result["per_request"]
        ] == rows
        assert result["fidelity"] == "exact" and any("after an EOS" in note for note in result["notes"])


def test_twins_are_alike_and_count_once(tmp_path):
    folder = next((DATA / "failfast").rglob("0")) / "ar_None_sf_4"
    assert (
        list(only(folder / "48.pickle").requests())
        == list(only(folder / "48.txt").requests())
        == list(only(folder).requests())
    )
    shutil.copy(folder / "48.pickle", tmp_path / "renamed.dat")
    assert counts(only(tmp_path / "renamed.dat")) == [["renamed", 60, 37, 52]]


def test_a_pickle_runs_no_code(run, write, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "could run code" in run.error(
        "import", write("x.pickle", pickle.dumps({"stats_each_round": Trap()})), "--out", "t"
    )
    assert not (tmp_path / "ran").exists()


def test_tables_as_people_save_them(write):
    forms = [
        TABLE,
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        "My run, Monday\n\n" + TABLE + ",,\n",
        *as_saved(TABLE),
    ]
    forms += [
        TABLE.replace("id,drafted,accepted", " ID , Drafted , ACCEPTED "),
        TABLE.replace("a,4,4", "\x1b[32ma,4.0,4\x1b[0m"),
    ]
    forms.append([{"id": name, "Drafted": 4, "Accepted": n} for name, n in (("a", 4), ("b", 0), ("a", 1))])
    forms.append('id,draft,target\na,1 2 3 4,1 2 3 4 5\nb,"[1, 2, 3, 4]","[9, 2, 3, 4, 5]"\na,1 2 3 4,1 9 3 4 5\n')
    for content in forms:
        assert counts(only(write("log", content))) == [["a", 8, 5, 7], ["b", 4, 0, 1]], content


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "c,2,3\n", "line 5: 3 tokens accepted of 2"),
        (TABLE + "c,-2,0\n", "line 5: drafted must be a number"),
        (TABLE + "c,2.5,0\n", "whole number"),
        (TABLE + "c,2,1e-320\n", "whole number"),
        (TABLE + "c,2\n", "2 cells"),
        (TABLE + "Total,12,5\n", "remove totals"),
        (TABLE + "c,5000,1\n", "limit of 1024"),
        ("round,drafted,accepted\n0,4,1\n0,4,2\n", "own 'id'"),
        ("id,draft,target\na,1 2 3,1\n", "unequal length"),
        ("round,drafted,accepted\n0,4,1\n2,4,2\n", "skips a round"),
        ("request_id,id,drafted,accepted\na,1,4,1\n", "mean the same"),
        ("hello\n", "no format"),
    ],
)
def test_bad_tables_are_refused_not_clamped(run, write, text, message):
    assert message in run.error("import", write("log.csv", text), "--out", "t.parquet")


def test_specdecode_bench_replays_as_its_authors_do(write):
    random = np.random.default_rng(0)
    rows = [
        {"id": i, "prompt_token_ids": [1, 2], "generated_token_ids": [3] * 50}
        | {
            key: {"acc_len": random.integers(1, 8, size).tolist()}
            for key, size in (("acc_eagle", 47), ("acc_ngram", 50))
        }
        for i in range(5)
    ]
    traces = simlab.import_logs(write("combined.jsonl", rows))
    for name, key in (("eagle3", "acc_eagle"), ("ngram", "acc_ngram")):
        rounds = 0
        for lengths in (row[key]["acc_len"] for row in rows):
            position = 1
            while position < len(lengths):
                position, rounds = position + min(lengths[position - 1], 4), rounds + 1
        summary = simlab.replay(traces[name], "static:k=3", "h100-specdecode-eagle3").summary
        assert (summary["rounds"], summary["draft_passes"]) == (rounds, 3 * rounds * (name == "eagle3"))
    assert '"method": "eagle3"' in simlab.recommend(traces["eagle3"], "h100-specdecode-eagle3", "vllm").settings
    as_array = simlab.import_logs(write("array/combined.json", json.dumps(rows, indent=1)))
    assert list(as_array["ngram"].requests()) == list(traces["ngram"].requests())


def test_spec_bench_speedup_and_damage(run, write):
    def answers(lengths, seconds):
        choices = [[{"new_tokens": [6], "wall_time": [time], "accept_lengths": lengths}] for time in seconds]
        return [{"question_id": i, "category": "qa", "choices": choice} for i, choice in enumerate(choices)]

    fast, plain = write("fast.jsonl", answers([4, 2], [1, 2])), write("plain.jsonl", answers([1] * 6, [3, 3, 60]))
    assert "measured speedup 2.250" in run("import", fast, "--baseline", plain, "--out", "t.parquet").stdout
    summary = run.json("replay", "t.parquet", "--policy", "recorded", "--hardware", A6000)
    assert (summary["tokens_per_round"], summary["fidelity"]) == (3, "estimated")
    damaged = write("damaged.jsonl", fast.read_bytes() + bytes(500))
    assert all(
        words in run.error("import", damaged, "--out", "d.parquet") for words in ("line 3", "NUL", "--keep-good")
    )
    assert "2 requests" in run("import", damaged, "--keep-good", "--out", "d.parquet").stdout


def as_log(trace, k, confidence=False):
    rounds, requests = simlab.replay(trace, f"static:k={k}", A6000).rounds, []
    for request in trace.requests():
        logged = []
        for row in rounds[rounds["id"] == request["id"]].itertuples():
            logged.append({"drafted": row.drafted, "accepted": row.accepted, "tokens": row.tokens})
            if confidence:
                behind = request["branches"].get(str(row.start + row.accepted), {"confidence": []})["confidence"]
                logged[-1]["confidence"] = (request["confidence"][row.start : row.start + row.accepted + 1] + behind)[
                    : row.drafted
                ]
        requests.append({"id": request["id"], "rounds": logged})
    return simlab.Trace.from_requests({"kind": "rounds", "max_new_tokens": trace.header.max_new_tokens}, requests)


@pytest.mark.compiled
def test_what_ifs_on_a_log_are_near_the_truth_and_labelled():
    trace = simlab.load_trace("smollm2-1.7b-135m")
    grids = ["static:k=1..10", "confidence:threshold=0.5,max=8", "heuristic"]
    truth, guess = (simlab.sweep(source, grids, A6000) for source in (trace, as_log(trace, 4, confidence=True)))
    assert set(guess["fidelity"]) == {"estimated"} and (guess["speedup"] / truth["speedup"] - 1).abs().max() < 0.03
    assert ((guess["speedup_low"] <= truth["speedup"]) & (truth["speedup"] <= guess["speedup_high"])).mean() > 0.7
    assert guess["rounds"][3] == truth["rounds"][3]  # at the log's own length nothing is left open
    with pytest.raises(simlab.Unanswerable, match="'confidence'"):
        simlab.replay(as_log(trace, 4), "confidence", A6000)


def test_a_cut_table_keeps_its_good_rows(write):
    assert counts(only(write("log.csv", TABLE + "c,4"), keep_good=True)) == counts(only(write("whole.csv", TABLE)))


def requests(path):
    return list(only(path).requests())


def test_requests_are_told_apart_under_any_usual_name(write):
    assert [request["id"] for request in requests(INPUTS / "other-id-column.csv")] == ["a", "b"]
    for name in ("requestId", "Prompt Index", "sample", "uuid"):
        assert len(requests(write("r.csv", f"{name},step,ms,drafted,accepted\n7,0,1.5,4,4\n8,1,1.6,4,1\n"))) == 2


def test_a_column_that_may_name_requests_is_never_passed_over_in_silence(write):
    for name, cells in (("job_id", "12"), ("who", "ab")):
        with pytest.raises(SimlabError, match=f"'{name}'. Rename"):
            requests(write("r.csv", f"{name},drafted,accepted\n{cells[0]},4,4\n{cells[1]},4,1\n"))
    with pytest.warns(SimlabWarning, match="If 'n' names requests"):
        assert len(requests(write("r.csv", "n,timestamp,drafted,accepted\n1,10:01,4,4\n2,10:02,4,1\n"))) == 1
    with pytest.raises(SimlabError, match="line 1: the id '' names no request"):
        requests(write("r.jsonl", [{"drafted": 4, "accepted": 1}, {"id": "a", "drafted": 4, "accepted": 1}]))


def test_decimal_commas_in_confidences(write):
    [request] = requests(INPUTS / "decimal-comma.csv")
    assert [item["confidence"] for item in request["rounds"]] == [[0.9, 0.25], [0.75]]
    cells = {
        "0,9;0,25": [0.9, 0.25],
        "[0,9, 0,25]": [0.9, 0.25],
        "0.9,0.25": [0.9, 0.25],
        "[0.9, 0.25,1]": [0.9, 0.25, 1],
    }
    for cell, values in (cells | {"0,1": [0, 1], "[0,1]": [0.1], "1,000": [1], "90% 25%": [0.9, 0.25]}).items():
        [request] = requests(write("r.csv", f'drafted,accepted,confidence\n{len(values)},1,"{cell}"\n'))
        assert request["rounds"][0]["confidence"] == values
    with pytest.raises(SimlabError, match="line 2"):
        requests(write("r.csv", "drafted;accepted;confidence\n2;1;0,75\n"))


def test_signals_past_the_limit_are_refused(write):
    def traced(width):
        request = {"id": "1", "prompt": [1], "output": [2], "draft": [2], "confidence": [0.5], "state": [[0.0] * width]}
        lines = {"simlab_trace": 1, "kind": "autoregressive"}, request
        return simlab.load_trace(write(f"{width}.jsonl", "\n".join(map(json.dumps, lines))))

    assert traced(4095).header.signals["state"] == 4095
    with pytest.raises(SimlabError, match="line 2.*4,097 numbers a token, over the limit of 4,096"):
        traced(4096)


def test_a_code_fence_round_a_file_does_no_harm(write):
    for name, text in {
        "p.csv": "prompt\nHi",
        "p.jsonl": '{"prompt": "Hi"}',
        "p.json": '[\n"Hi"]',
        "p.txt": "Hi",
    }.items():
        assert [prompt.content for prompt in simlab.read_prompts(write(name, f"```text\n{text}\n```\n"))] == ["Hi"]
    assert len(requests(write("r.jsonl", '```json\n{"drafted": 4, "accepted": 1}\n```\n'))) == 1


def test_a_table_of_rounds_may_be_parquet(tmp_path):
    pd.DataFrame({"id": [1, 2], "drafted": 2, "accepted": 1, "confidence": [[0.5, 1]] * 2}).to_parquet(
        tmp_path / "r.parquet"
    )
    assert [request["rounds"][0]["confidence"] for request in requests(tmp_path / "r.parquet")] == [[0.5, 1]] * 2
