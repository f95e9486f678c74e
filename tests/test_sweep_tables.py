"""Tables of a sweep, as people write them."""

import pytest
from conftest import DATA, as_saved

import simlab
from simlab import SimlabError, advise, read_runs

SWEEP = [(0, 25, 1), (2, 15.625, 2.4), (4, 1000 / 60, 3)]  # k, ms a token, tokens a round
FORMS = [
    "k,tok_s,acceptance_rate\n0,40,\n2,64,0.7\n4,60,0.5",
    "My sweep, on a 3090\n\nK;Tok/s;Acceptance\n0;40,0;\n;;\n2;64,0;0,7\n4;60,0;0,5\nThat is all, thanks for the 2 tips.",
    "k\tms_per_token\ttokens_per_round\n0\t25\t1\n2\t15.625\t2.4\n4\t16.6667\t3",
    'k,tok_s,acceptance\n0,"40,0"\n2,"64,0","70 %"\n4,"60,0","50 %"',
    """## Results
Here is the table, at k = 2, 4:

| `--spec-draft-n-max` | prompt t/s | **average tk\\s** | VRAM | aggregate_accept_rate | speedup |
|:--|--:|--:|--|--|--|
| n/a - no mtp | 900 | 40 tok/s | 20 GB | n/a | 1x |
| **2** (best) | 880 | **64.0 ± 0.4** (+60%) | 21 GB | ~70% | 1.6x |
| 4 | 870 | 60 t/s | 21 GB | 500/1000 (50%) | 1.5x |
| 8 | - | OOM | - | - | - |

So 2 wins | by 4 tok/s.""",
    "> config | decode speed | accept (%)\n> --|--|--\n> Baseline | 40 | —\n> EAGLE-3 k=2 | 64 | 70\n> eagle3, k=4 | 60 | 50",
    "mode,TPOT (ms),ITL (ms),Mean acceptance length\noff,25,25,\nMTP2,15.625,37.5,2.4\nMTP4,16.6667,50,3.0",
    "num_speculative_tokens  tokens/s  acceptance rate\n------  ---  ---\nnone  40  -\n2  64  70\n4  60  50",
    "# k,tok_s,tokens_per_round\n0.000e+00,4.000e+01,1.000e+00\n2.000e+00,6.400e+01,2.400e+00\n4.000e+00,6.000e+01,3.000e+00",
    "k tok/s acceptance\n0 40\n2 64 0.7\n4 60 0.5",
    "| k | 0 | 2 | 4 |\n|-|-|-|-|\n| tok/s | 40 | 64 | 60 |\n| acceptance | | 0.7 | 0.5 |",
    "| | baseline | k=2 | k=4 |\n|---|---|---|---|\n| tok/s | 40 | 64 | 60 |\n| acceptance | - | 70% | 50% |",
    "k,tok_s,drafted,accepted\n0,40,0,0\n2,64,1000,700\n4,60,2000,1000",
    "Draft tokens,tok_s,Accepted\n0,40,\n2,64,70%\n4,60,50%",
    "n-max,tok/s,acceptance/pos\n0,40,\n2,64,0.8 0.6\n4,60,(0.8 0.6 0.4 0.2)",
    "k,tok_s,speedup,acceptance / mean len\n0,40,1,\n2,,1.6x,70% / 2.4\n4,,1.5x,50% / 3.0",
    "speculative-num-draft-tokens,ms/step,accept len\noff,25,\n3,37.5,2.4\n5,50,3",
    "Condition|Decode t/s (± sd)|Accepted/draft|Acceptance\nNo speculation|40||\nn-max 0|35||100%\n"
    "maximum 2|64 ± 1|1.4|1,400/2,000 = 70%\nmtp-n4|60 ± 2|2|50%\nmaximum 9|not kept||not kept",
    'k,tok_s,acceptance,note\n(tokens),(tok/s),(share),\n0,４０．０,,"two\nlines"\n# warm from here\n2,64,0.7,\n4,60,0.5,\n'
    "Total,164,1.2,",
    "k,speed,acceptance\n0,25 ms,\n2,15.625 ms,0.7\n4,16.6667 ms,0.5",
]


def figures(runs):
    return [pytest.approx((run.stated_k, run.token_ms, run.tokens_per_round), rel=1e-4) for run in runs]


def test_the_plain_table():
    assert figures(read_runs(DATA / "logs" / "sweep-table.csv")) == SWEEP


@pytest.mark.parametrize("text", FORMS, ids=range(len(FORMS)))
def test_every_form_gives_the_same_sweep(write, text):
    for content in (text, text.upper(), f"```\n{text}\n```", *as_saved(text)):
        runs = read_runs(write("table", content))
        assert figures(runs) == SWEEP and not any(run.group or run.conditions for run in runs)
        assert all("is left out" in note for run in runs for note in run.caveats)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("k,tok_s,acceptance\n2,64,2.4\n4,60,3.0", "percentage or the tokens a round"),
        ("k,tok_s,acceptance\n2,64,0.7\n4,60,50", "mixes shares with percentages"),
        ("k,tok_s,acceptance\n2,64,0.5-0.9", "line 2: acceptance is '0.5-0.9', which is several figures"),
        ("k,tok_s,acceptance\n2,64,5,0,7", "line 2: 5 cells under a header of 3"),
        ("k;tok_s;acceptance\n2;1,064;70%", "decimals or thousands"),
        ("k,tok_s,acceptance\n4-5,64,0.7", "no single draft length"),
        ("k,tok_s,acceptance\n2,fast,0.7", "line 2 is left out: 'tok_s' is 'fast'"),
        ("k,tok_s,acceptance\n2,-64,0.7", "must be a number"),
        ("k,tok_s,acceptance\n2,64,170%", "between 0 and 1"),
        ("k,tok_s,tokens_per_round\n2,64,3.4", "1 to 3 tokens"),
        ("run,tok_s,acceptance\n1,64,0.7\n2,60,0.5", "'run' as repeat.*No column reads as the draft length"),
        ("k,ms/step\n0,25\n2,37", "without an acceptance"),
        ("k,tok/s,tokens/s,acceptance\n2,64,70,0.7", "could each be the figure"),
        ("k,tok_s,acceptance\noff,64,0.7", "reads as the baseline"),
        ("k,tok_s,acceptance,p_min\n2,64,0.7,75", "p-min must lie"),
        ("k,tok_s,acceptance\n9999,64,0.7", "limit of 1,024"),
    ],
)
def test_what_is_unclear_is_named(write, text, cause):
    with pytest.raises(SimlabError, match=cause):
        read_runs(write("table", text))


def test_other_cells_settle_a_thousands_mark(write):
    for text in ("k;tok_s;acceptance\n2;1,250;0.7", "k;tok_s;acceptance\n2;1.250;0,7", "k;tok_s;ar\n2;1 250,0;70%"):
        assert read_runs(write("table", text))[0].token_ms == 0.8


def test_p_min_method_and_engine(write):
    text = "engine,setting,tok_s,acceptance\nllama.cpp,MTP n-max 7 p-min 0.75,60,0.78\n"
    (run,) = read_runs(write("table", text), k=3)
    assert (run.engine, run.method, run.k, run.p_min, run.is_static) == ("llamacpp", "mtp", 7, 0.75, False)


def test_a_tree(write):
    text = "speculative_num_steps,topk,speculative_num_draft_tokens,tok_s,accept len\n3,4,16,60,2.9\n3,1,4,55,2.4"
    for table in (text, text.replace("speculative_num_draft_tokens", "draft tokens")):
        assert [(run.k, run.tree) for run in read_runs(write("table", table))] == [(3, (3, 4, 16)), (3, None)]


@pytest.mark.parametrize(
    "text",
    [
        "group,k,tok_s,acceptance\ncode,0,40,\nCode.,2,64,0.7\nprose,0,40,\nprose,2,50,0.4",
        "workload,gpu,k,tok_s,acceptance\n,3090,0,40,\ncode,3090,2,64,0.7\nprose,3090,2,50,0.4",
        "k|code tok/s|code accept|prose tok/s|prose accept\n0|40||40|\n2|64|70%|50|40%",
        "n-max|code t/s|prose t/s|acceptance code / prose\n— (plain)|40|40|—\n2|64|50|70% / 40%",
        "task,k,tok_s,acceptance\ncode,0,40,\n,2,64,0.7\nprose,0,40,\n,2,50,0.4",
        "task,k,baseline tok/s,spec tok/s,acceptance\ncode,2,40,64,0.7\nprose,2,40,50,0.4",
        "# code\nk,tok_s,acceptance\n0,40,\n2,64,0.7\n\n**prose:**\n\nk,tok_s,acceptance\n0,40,\n2,50,0.4",
    ],
    ids=range(7),
)
def test_each_group_has_its_baseline(write, text):
    cases = advise(write("table", text)).cases
    found = [(case.group.lower().strip("."), case.breakdown["speedup"], case.runs[0].acceptance_rate) for case in cases]
    assert found == [("code", pytest.approx(1.6), 0.7), ("prose", pytest.approx(1.25), 0.4)]


@pytest.mark.parametrize(("name", "speed"), [("tok_s", 25), ("tok_s", 200), ("throughput (tok/s)", 200)])
def test_a_speed_under_load_is_made_one_requests(write, name, speed):
    runs = read_runs(write("table", f"k,concurrency,{name},acceptance\n2,1,50,0.7\n2,8,{speed},0.7"))
    assert [(run.concurrency, run.token_ms) for run in runs] == [(1, 20), (8, 40)]


def test_what_is_passed_over_is_said(write):
    caveat = read_runs(write("table", "k,ms/step,acceptance\n2,64,0.7\n2,50,0.6\n3,61,"))[0].caveat
    assert "taken as repeats" in caveat and "line 4 is left out" in caveat
    (run,) = read_runs(write("table", "k|tok_s|acceptance\n2|62 / 66|68–72%"))
    assert (run.token_ms, run.acceptance_rate) == pytest.approx((15.625, 0.7)) and "their mean" in run.caveat
    notes = advise(write("table", "group,k,tok_s,ar\na,0,40,\nb,0,40,\nb,2,64,0.7")).notes
    assert any("line 2 is like none of the runs" in note for note in notes)
    assert "reads as a speed" in read_runs(write("table", "k,Overall,acceptance\n2,64,0.7"))[0].caveat


def test_a_table_above_one_of_its_logs_is_read(write):
    log = (DATA / "logs" / "tail-of-log.log").read_text()
    assert figures(read_runs(write("post", f"{FORMS[4]}\n\n{log}"))) == SWEEP


@pytest.mark.parametrize(
    "table",
    [
        "k,time\n0,0:40\n3,0:25\n",
        "k;Elapsed\n0;1:20,0\n3;0:50,0\n",
        "| k | duration (h:mm:ss) |\n|-|-|\n| 0 | 1:36:00 |\n| 3 | 1:00:00 |\n",
        "k,time,tok_s\n0,14:05,40\n3,14:09,64\n",
        "k，method，tok_s\n0，，40\n3，ＭＴＰ，64\n",
    ],
)
def test_a_stopwatchs_readings_and_full_width_text(write, table):
    advice = simlab.advise(write("runs.csv", table))
    assert (advice.best_k, advice.speedup) == (3, pytest.approx(1.6))


def test_a_time_of_day_is_no_duration(write):
    with pytest.raises(simlab.SimlabError, match="No column reads as a speed"):
        simlab.advise(write("runs.csv", "k,time\n0,14:05\n3,14:09\n"))
