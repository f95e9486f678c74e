"""The command line as a whole: its help, and what it loads as it starts."""

import inspect
import json
import re
import shlex
import subprocess
import sys

import click
import pytest
from conftest import A6000, AS_A_USER, DATA, LIVE

import simlab
from simlab.cli import cli, output
from simlab.overview import JOBS

BUNDLED = "smollm2-1.7b-135m"
A100 = "a100-vllm-llama3.1-8b-eagle3"
SLOW_TO_IMPORT = {"numba", "pandas", "scipy", "matplotlib", "rich", "jinja2", "torch", "transformers"}


def in_a_process(*arguments):
    """What the command printed, and the modules that it imported."""
    script = "import sys; from simlab.cli import cli; cli(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    *lines, modules = subprocess.check_output(command, text=True, env=AS_A_USER).splitlines()
    return "\n".join(lines), set(modules.split())


def test_help_lists_every_command_under_a_job_and_loads_no_library():
    text, modules = in_a_process("--help")
    assert not modules & {*SLOW_TO_IMPORT, "numpy", "pyarrow", "pydantic"}
    assert re.findall(r"^  ([a-z-]+)  +[A-Z].*\.$", text, re.MULTILINE)[1:] == list(cli.commands)  # after --version
    assert all(f"\n{job}:\n" in text for job in JOBS)
    for name, command in cli.commands.items():
        assert re.search(rf"^  {name} +{re.escape(command.get_short_help_str(99))}$", text, re.MULTILINE)
    whole = subprocess.run([sys.executable, "-Ximporttime", "-m", "simlab", "-h"], capture_output=True, text=True)
    assert whole.stdout == f"{text}\n" and " click\n" not in whole.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ("advise", DATA / "logs" / "vllm-0.35.log", "--hardware", A6000),
        ("estimate", "--target", "Qwen3-8B", "--drafter", "eagle3", "--device", "h100-sxm", "--engine", "vllm"),
        ("recommend", LIVE, "--hardware", A6000, "--engine", "vllm"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_advice_loads_no_slow_library(arguments):
    assert not in_a_process(*arguments)[1] & {"pandas", "scipy.special", "matplotlib", "rich", "urllib3", "torch"}


@pytest.mark.parametrize(
    ("arguments", "first", "second"),
    [
        (f"recommend {LIVE} --hardware {A6000} --engine vllm", r"(The verdict is open|Speculate).*\dx.* to \d", "--"),
        (f"recommend {LIVE} --draft-ms 9 --target-ms 10 --engine vllm", r"Do not speculate.*x \(.* to ", "# Do not"),
        (
            "advise --k 3 --tok-s 63 --acceptance-rate 0.56 --baseline-tok-s 42 --method mtp --engine vllm",
            r"Speculate\. Best: k=3 .* 1\.50x \(1\.48 to 1\.52\)",
            "--speculative-config",
        ),
        (
            "estimate --target Qwen3-32B --drafter Qwen3-1.7B --device h100-sxm --engine vllm",
            r"Speculate\. Best: k=\d, at \d\.\d\dx \(.* to ",
            "--speculative-config",
        ),
        (f"load {LIVE} --policy static --hardware {A100} --concurrency 2 --requests 20", r"static.* 2 in flight: ", ""),
        (f"hardware {A6000}", r"A plain token takes 52\.6 ms", f"--hardware {A6000}"),
        (f"info {BUNDLED}", rf"{BUNDLED} is a sound trace .*64 requests, 11,187 tokens", ""),
    ],
    ids=lambda value: value.split()[0] if value else "",
)
def test_a_command_opens_with_its_answer_and_ends_with_its_notes(run, arguments, first, second):
    result = run(*arguments.split())
    lines = result.output.splitlines()
    assert re.match(first, lines[0]) and second in lines[1]
    assert result.output == result.stdout + result.stderr


@pytest.mark.parametrize("name", cli.commands)
def test_a_commands_help_has_an_example_that_parses_and_describes_every_option(name):
    command = cli.commands[name]
    assert [item.name for item in command.params if isinstance(item, click.Option) and not item.help] == []
    examples = re.findall(r"^  simlab (.*)", inspect.cleandoc(command.help).replace("\\\n", ""), re.MULTILINE)
    assert examples
    for first, *words in map(shlex.split, examples):
        assert first == name
        command.make_context(name, words)


@pytest.mark.compiled
@pytest.mark.parametrize(("policy", "flags"), [("static:k=4", []), ("confidence", ["--json"])])
def test_a_small_replay_loads_no_slow_library_and_gives_what_machine_code_does(run, policy, flags):
    arguments = ("replay", BUNDLED, "--policy", policy, "--hardware", A6000, *flags)
    text, modules = in_a_process(*arguments)
    assert not modules & SLOW_TO_IMPORT
    assert not {name for name in modules if name.startswith(("simlab.engines.", "simlab.cli.live"))}
    assert text == run(*arguments).stdout.rstrip("\n")


def test_replay_json_has_the_contracts_keys(run):
    result = run.json("replay", LIVE, "--policy", "static:k=2", "--draft-ms", 1, "--target-ms", 9, "--rounds")
    keys = "policy fidelity requests tokens rounds drafted accepted draft_passes acceptance_rate tokens_per_round total_ms baseline_ms speedup mean_speedup"
    assert all(set(keys.split()) <= holder.keys() for holder in (result, *result["per_request"]))
    assert result["per_request"][0]["log"][0] == {"start": 0, "drafted": 2, "accepted": 2}


def test_each_requests_json_is_the_same_before_and_after_its_table_is_made():
    trace = simlab.synthetic_trace(0.6, requests=3, tokens=20)  # its requests have no group
    result = simlab.replay(trace, "static", A6000)
    before = json.dumps(result.to_dict())
    assert result.requests["speedup"].tolist() == [row["speedup"] for row in result.to_dict()["per_request"]]
    assert json.dumps(result.to_dict()) == before


def test_a_mistake_is_named_as_the_user_would_write_it(run):
    assert "Did you mean 'sweep'" in run.error("swep")
    said = run.error("profile", "--from-bench", "b.json", "--topk", 2, "--out", "p.toml")
    assert "--topk does not go with --from-bench" in said


def test_a_tree_past_the_limit_is_refused_as_the_options_are_read():
    with pytest.raises(simlab.SimlabError, match="topk must lie between"):
        cli.commands["record"].make_context("record", ["--tree", "topk=65,steps=5", "--out", "t"])


def test_only_hugging_face_models_need_torch(tmp_path):
    script = """
import sys
sys.modules["torch"] = None
import simlab
from simlab import *
for target in ("missing.gguf", "gpt2"):
    try:
        record(target, prompts=["a"])
    except SimlabError as error:
        print("[record]" in str(error))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split() == ["False", "True"]


def test_a_sweep_with_trees_prints_the_tokens_a_round(run):
    arguments = ("sweep", "smollm2-135m-eagle3", "--policy", "tree:topk=2,steps=3,nodes=4", "--hardware", A6000)
    assert f" {run.json(*arguments)['rows'][0]['tokens_per_round']:.2f}" in run(*arguments).stdout


def test_help_lists_a_command_that_a_program_adds(run, monkeypatch):
    monkeypatch.setitem(cli.commands, "mine", click.Command("mine", help="Do my own thing."))
    assert re.search(r"Other commands:\n  mine +Do my own thing", run("--help").output)


def test_a_table_lines_up_wide_characters_and_wraps_its_text(capsys, monkeypatch):
    monkeypatch.setattr(output, "_WIDEST_TABLE", 32)
    rows = [{"name": "模型", "gain": 1.5, "why": "one two three four five six"}, {"name": "b\x1b", "gain": None}]
    output.print_table(rows, {"name": ("name", ""), "gain": ("its\ngain", ".2f"), "why": ("why", "")})
    assert capsys.readouterr().out.splitlines() == [
        "        its",
        "name   gain  why",
        "─" * 32,
        "模型   1.50  one two three four",
        "             five six",
        "b\\x1b     -  -",
    ]
