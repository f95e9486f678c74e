"""No command and no function loses or mixes the user's files."""

import gzip
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
from conftest import A6000, LIVE, ROOT
from PIL import Image, PngImagePlugin

import simlab
from simlab import SimlabError
from simlab.cli import cli
from simlab.core import files

ROUNDS = "id,drafted,accepted\na,4,4\na,4,1\n"
BENCH = "| model | test | t/s |\n|---|---|---|\n| m | tg128 | 50 |\n| m | pp4 | 160 |\n"
POLICY = "import simlab\n\nclass Two(simlab.Policy):\n    def limit(self, draft):\n        return 2\n"
STATIC = ("--policy", "static:k=2")
SYNTH = ("synth", "--acceptance", 0.7, "--requests", 3, "--tokens", 8)
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's devices and limits")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".pyc"}


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def shell(line, **environment):
    """Run a line of bash in which `simlab` is this checkout."""
    script = f'simlab() {{ "{sys.executable}" -m simlab "$@"; }}; set -o pipefail; {line}'
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment)
    assert "Traceback" not in result.stderr and "Exception ignored" not in result.stderr, result.stderr
    return result


@pytest.fixture
def project(write, live, tmp_path):
    live.save(tmp_path / "t.parquet")
    shutil.copy(LIVE, tmp_path / "t.jsonl")
    write("h.toml", "draft_ms = 1\ntarget_ms = 10\n")
    write("my.py", POLICY)
    write("fitted.py", f"{POLICY}\nWEIGHTS = open('weights.csv').read()\nimport simlab_test_helper\n")
    write("weights.csv", "0.5")
    write("simlab_test_helper.py", "")
    sys.modules.pop("simlab_test_helper", None)
    write("logs/rounds.csv", ROUNDS)
    write("logs/notes.txt", "What I ran.")
    write(
        "logs/plain.jsonl",
        [{"question_id": 1, "choices": [{"accept_lengths": [1], "new_tokens": [1], "wall_time": [1]}]}],
    )
    write(
        "answers.jsonl", [{"question_id": 1, "choices": [{"accept_lengths": [3], "new_tokens": [3], "wall_time": [1]}]}]
    )
    write("bench.md", BENCH)
    write("bench-curve.png", BENCH)
    write("trace.png", LIVE.read_bytes())


@pytest.mark.parametrize(
    "command",
    [
        "sweep t.parquet --policy static --hardware h.toml --out t.parquet",
        "sweep t.jsonl --policy static --hardware h.toml --out t.jsonl",
        "sweep t.parquet --policy static --hardware h.toml --out h.toml",
        "sweep t.parquet --policy my.py:Two --hardware h.toml --out my.py",
        "sweep t.parquet --policy fitted.py:Two --hardware h.toml --out weights.csv",
        "sweep t.parquet --policy fitted.py:Two --hardware h.toml --out simlab_test_helper.py",
        "advise trace.png --plot trace.png",
        "sweep trace.png --policy static --hardware h.toml --out s.csv --plot trace.png",
        "export t.parquet --out t.parquet",
        "export t.jsonl --out t.jsonl",
        "merge t.parquet --out t.parquet",
        "import t.jsonl --out t.jsonl",
        "import logs/rounds.csv --out logs/rounds.csv",
        "import logs --out logs/rounds.csv",
        "import logs --run rounds --out logs/notes.txt",
        "import answers.jsonl --baseline logs/plain.jsonl --out logs/plain.jsonl",
        "import t.parquet --out .",
        "profile --from-bench bench.md --draft-ms 1 --out bench.md",
        "profile --from-bench bench-curve.png --draft-ms 1 --out bench.toml",
        "profile --from-bench bench-curve.png --draft-bench bench.md --out bench.md --plot c.png",
    ],
)
def test_an_output_that_names_an_input_is_refused(command, run, project):
    before = contents(".")
    assert "would be lost" in run.error(*command.split())
    assert contents(".") == before


@pytest.mark.parametrize("name", ["hard", "soft", "./logs/../t.parquet", "new/../t.parquet", "here/t.parquet"])
def test_an_input_is_known_under_any_name(name, run, project):
    os.link("t.parquet", "hard")
    Path("soft").symlink_to("t.parquet")
    Path("here").symlink_to(".")
    before = Path("t.parquet").read_bytes()
    assert "same file as the input t.parquet" in run.error("export", "t.parquet", "--out", name)
    assert Path("t.parquet").read_bytes() == before


def test_two_outputs_cannot_share_a_file(run, project):
    assert "are one file" in run.error("sweep", "t.parquet", "--hardware", A6000, "--out", "s.png", "--plot", "./s.png")


def test_every_command_is_guarded():
    assert all(command.callback.__module__ == "simlab.cli.commands" for command in cli.commands.values())


def test_functions_keep_a_programs_inputs(run, project):
    trace, profile = simlab.load_trace("t.parquet"), simlab.load_profile("h.toml")
    table = simlab.sweep(trace, "static:k=2", profile)
    [imported] = simlab.import_logs("logs/rounds.csv").values()
    before = contents(".")
    for attempt in (
        lambda: simlab.write_csv(table, "t.parquet"),
        lambda: simlab.write_csv(table, "h.toml"),
        lambda: trace.export("t.parquet"),
        lambda: profile.save("t.parquet"),
        lambda: imported.save("logs/rounds.csv"),
        lambda: simlab.profile_from_bench("bench.md", draft_ms=1).save("bench.md"),
    ):
        with pytest.raises(SimlabError, match="Give the output another name"):
            attempt()
    assert contents(".") == before


def test_a_program_may_save_what_it_loaded(run, project):
    for draft_ms in (2, 3):
        simlab.load_profile("h.toml", draft_ms=draft_ms).save("h.toml")
        simlab.load_trace("t.jsonl").save("t.jsonl")
    assert simlab.load_profile("h.toml").draft_ms == 3


def test_a_rerun_replaces_its_own_output_and_keeps_its_permissions(run):
    run(*SYNTH, "--out", "s.parquet")
    Path("s.parquet").chmod(0o600)
    run("synth", "--acceptance", 0.7, "--requests", 5, "--out", "s.parquet")
    assert len(simlab.load_trace("s.parquet")) == 5 and names() == ["s.parquet"]
    assert stat.S_IMODE(Path("s.parquet").stat().st_mode) == 0o600


def test_any_command_keeps_a_recording_that_it_replaces(run):
    shutil.copy(ROOT / "traces" / "gpt2-distilgpt2.parquet", "t.parquet")
    assert "t.parquet.old1" in run(*SYNTH, "--out", "t.parquet").stderr
    assert Path("t.parquet.old1").read_bytes() == (ROOT / "traces" / "gpt2-distilgpt2.parquet").read_bytes()


@pytest.mark.parametrize(
    ("out", "made"), [("logs/t.parquet",) * 2, ("logs/t.jsonl",) * 2, ("logs", "logs/rounds.parquet")]
)
def test_an_import_into_its_own_folder_does_not_import_itself(out, made, run, write):
    for rows in (ROUNDS, ROUNDS + "b,4,2\n"):
        write("logs/rounds.csv", rows)
        run("import", "logs", "--out", out)
    assert len(simlab.load_trace(made)) == 2 and len(names("logs")) == 2


def test_an_import_of_several_runs_or_of_a_trace_can_be_run_again(run, write):
    write("logs/a.jsonl", [{"drafted": 4, "accepted": 2}])
    write("logs/b.jsonl", LIVE.read_bytes())
    for _ in range(2):
        run("import", "logs", "--out", "logs/t.parquet")
    assert names("logs") == ["a.jsonl", "b.jsonl", "t-a.parquet", "t-b.parquet"]


def test_a_trace_of_the_users_in_an_imported_folder_is_an_input(run, write, live):
    write("logs/a.csv", ROUNDS)
    live.save("logs/t.parquet")
    assert "would be lost" in run.error("import", "logs", "--out", "logs/t.parquet")


def test_a_symbolic_link_is_written_through(run, write):
    Path("link.parquet").symlink_to("store/real.parquet")
    for _ in range(2):  # the first time, it leads nowhere
        run(*SYNTH, "--out", "link.parquet")
        assert Path("link.parquet").is_symlink() and len(simlab.load_trace("store/real.parquet")) == 3
    Path("loop").symlink_to("loop")
    assert "symbolic links" in run.error(*SYNTH, "--out", "loop")


@posix
def test_a_pipe_is_written_to_and_read_from(run, live):
    os.mkfifo("pipe")
    got = []
    reader = threading.Thread(target=lambda: got.append(Path("pipe").read_bytes()), daemon=True)
    reader.start()
    run("export", LIVE, "--out", "pipe")
    reader.join()
    assert Path("pipe").is_fifo() and len(got[0].splitlines()) == len(live) + 1
    threading.Thread(target=Path("pipe").write_text, args=["one\ntwo\n"], daemon=True).start()
    assert [prompt.content for prompt in simlab.read_prompts("pipe")] == ["one", "two"]


@posix
def test_standard_output_gets_the_data_alone(run, live):
    result = shell(
        f"echo kept > f; simlab export {LIVE} --out /dev/stdout >> f; simlab export {LIVE} --out /dev/stdout"
    )
    assert Path("f").read_text() == "kept\n" + result.stdout
    assert len([json.loads(line) for line in result.stdout.splitlines()]) == len(live) + 1


def test_a_name_that_ends_in_gz_is_compressed(run, live):
    run("export", LIVE, "--out", "t.jsonl")
    run("export", LIVE, "--out", "t.jsonl.gz")
    run("merge", LIVE, "--out", "m.jsonl.gz")
    assert gzip.decompress(Path("t.jsonl.gz").read_bytes()) == Path("t.jsonl").read_bytes()
    assert gzip.decompress(Path("m.jsonl.gz").read_bytes()).startswith(b'{"simlab_trace"')
    run("merge", LIVE, "--out", "t.parquet.gz")  # Parquet is compressed within
    assert len(simlab.import_logs("t.parquet.gz")["t"]) == len(live)


@posix
@pytest.mark.parametrize("command", ["import rounds.csv --out t", "synth --acceptance 0.7 --out t", f"info {LIVE}"])
def test_a_full_disk_gives_a_message_and_leaves_nothing(command, run, write):
    write("rounds.csv", "id,drafted,accepted\n" + "".join(f"{number},4,2\n" for number in range(200)))
    Path("tmp").mkdir()
    result = shell(f"ulimit -f 1; simlab {command}", TMPDIR=str(Path("tmp").absolute()))
    assert result.returncode == 1 and "TMPDIR" in result.stderr
    assert names() == ["rounds.csv", "tmp"] and not names("tmp")


@posix
def test_a_failed_write_leaves_the_old_file(run, live, write):
    live.save("t.parquet")
    write("t.jsonl", "old")
    assert "Cannot write t.jsonl" in shell("ulimit -f 1; simlab export t.parquet --out t.jsonl").stderr
    assert Path("t.jsonl").read_text() == "old" and len(names()) == 2


@posix
def test_standard_output_may_be_full_or_closed(run):
    synth = " ".join(map(str, SYNTH))
    for line in ("--help", "hardware", f"{synth} --out a.parquet"):
        result = shell(f"simlab {line} > /dev/full")
        assert result.returncode == 1 and "No space left" in result.stderr
    assert shell(f"simlab {synth} --out b.parquet >&-").returncode == 0
    assert not shell("simlab export smollm2-1.7b-135m --out /dev/stdout | head -c 1").stderr
    assert len(simlab.load_trace("a.parquet")) == len(simlab.load_trace("b.parquet")) == 3


def test_a_folder_replaces_only_what_simlab_put_there(run, write):
    def fill(**texts):
        with files.OutputFolder("r").staged() as scratch:
            for name, text in texts.items():
                files.write_text(scratch / "sub" / name, text)

    fill(a="1", b="1")
    fill(a="2")
    fill(b="3")
    write("r/sub/mine", "my work")
    before = contents("r")
    with pytest.raises(SimlabError, match="mine was not written by simlab"):
        fill(a="4", mine="4")
    assert contents("r") == before
    write("r/sub/a", "edited")
    with pytest.warns(simlab.SimlabWarning, match="a.old1"):
        fill(a="5")
    found = {path.name: text for path, text in contents("r/sub").items()}
    assert found == {"a": b"5", "a.old1": b"edited", "b": b"3", "mine": b"my work"}


@pytest.mark.parametrize("name", ["index.html", "tables/main.tex", "manifest.json", "tables"])
@pytest.mark.parametrize("command", [("report", LIVE, "--hardware", A6000), ("demo",)])
def test_a_report_refuses_a_folder_where_the_users_file_would_be_lost(command, name, run, write):
    write(f"paper/{name}", "my work")
    assert name in run.error(*command, "--out", "paper")
    assert list(contents("paper").values()) == [b"my work"]


@pytest.mark.slow
def test_a_report_replaces_one_of_the_first_release_and_its_own(run, write, no_figures):
    """That release's reports have no listing of their files."""
    write("r/manifest.json", '{\n  "simlab_report": 1,\n  "version": "0.1.0"\n}')
    write("r/index.html", "<p>Made by simlab 0.1.0;</p>")
    for name in ("tables/main.tex", f"1-trace-on-{A6000}/sweep.csv", "notes.txt"):
        write(f"r/{name}", "old")
    run("report", LIVE, *STATIC, "--hardware", A6000, "--out", "r")
    run("report", "r/manifest.json", "--title", "Again", "--out", "r")
    assert "Again" in Path("r/index.html").read_text()
    assert [path.name for path, text in contents("r").items() if text == b"old" or ".old" in path.name] == ["notes.txt"]


def test_a_report_does_not_replace_its_inputs(run, write):
    with files.OutputFolder("r").staged() as scratch:
        shutil.copy(LIVE, scratch / "index.html")
    write("e.toml", f'traces = "r/index.html"\nhardware = "{A6000}"\npolicies = "static:k=2"\n')
    assert "also an input" in run.error("report", "e.toml", "--out", "r")


@pytest.mark.parametrize(
    ("logs", "out", "name"),
    [(["a.csv"], "data/", "a.parquet"), (["a.csv", "b.csv"], "data/t.jsonl", "t-b.jsonl"), (["a.csv", "b.csv"], "data", "b.parquet")],
)  # fmt: skip
@pytest.mark.parametrize("content", ["text", "empty", "table", "trace"])
def test_an_import_takes_no_name_that_a_file_of_the_users_has(logs, out, name, content, run, write, live):
    for log in logs:
        write(log, ROUNDS)
    path = write(f"data/{name}", "" if content == "empty" else "my work")
    if content == "table":
        pd.DataFrame({"drafted": [4], "accepted": [1]}).to_parquet(path)
    elif content == "trace":
        live.save(path)
    before = contents(".")
    assert name in run.error("import", *logs, "--out", out) and contents(".") == before


def test_the_import_of_another_log_of_the_same_name_is_kept(run, write):
    run("import", write("monday/rounds.csv", ROUNDS), "--out", "data/")
    first = Path("data/rounds.parquet").read_bytes()
    for _ in range(2):
        run("import", write("tuesday/rounds.csv", ROUNDS.replace("4,1", "4,3")), "--out", "data/")
    assert names("data") == ["rounds.parquet", "rounds.parquet.old1"]
    assert Path("data/rounds.parquet.old1").read_bytes() == first


def test_a_profile_replaces_only_its_own_unedited_curve(run, write):
    command, curve = ("profile", "--from-bench", "bench.md", "--draft-ms", 1, "--out", "m.toml"), Path("m-curve.png")
    drawn = []
    for speed in ("160", "120"):
        write("bench.md", BENCH.replace("160", speed))
        assert "m-curve.png" in run(*command).stdout
        drawn.append(curve.read_bytes())
    assert drawn[0] != drawn[1]
    with Image.open(curve) as picture:
        texts = PngImagePlugin.PngInfo()
        texts.add_text("simlab", picture.info["simlab"])
        picture.putpixel((5, 5), (255, 0, 0))
        picture.save("edited.png", pnginfo=texts)
        picture.save("other.png")
    for mine in (b"my work", Path("edited.png").read_bytes(), Path("other.png").read_bytes()):
        curve.write_bytes(mine)
        assert "--plot" in run(*command).stderr and curve.read_bytes() == mine
    run(*command, "--plot", curve)
    assert curve.read_bytes() != mine


FILL = """
import os, sys, simlab
from simlab.core import files
text, left = sys.argv[1], int(sys.argv[2])
def replace(*paths, real=os.replace):
    global left
    if (left := left - 1) < 0:
        os._exit(9)
    real(*paths)
trace = simlab.synthetic_trace(0.7, requests=1, tokens=4)
with files.scratch_folder(), files.OutputFolder("r").staged() as scratch:
    for name in ("a", "sub/b", "sub/c"):
        files.write_text(scratch / name, text)
    os.replace = replace
"""


@pytest.mark.slow
@posix
def test_a_later_run_clears_what_killed_runs_left(run, write):
    """The first run ends. Each of the next is killed at another of its moves, and the last ends again."""
    script, environment = write("fill.py", FILL), os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": "tmp"}
    Path("tmp").mkdir()
    write("r/.simlab-settings", "my work")
    for number, moves in enumerate((99, 1, 2, 3, 99)):
        ended = subprocess.run([sys.executable, script, str(number), str(moves)], env=environment)
        assert ended.returncode == (0 if moves == 99 else 9) and bool(names("tmp")) == (moves != 99)
        if number == 0:
            write("r/sub/b", "edited")
    found = {str(path): text for path, text in contents("r").items() if path.name != "simlab-files.json"}
    assert found == {"r/a": b"4", "r/sub/b": b"4", "r/sub/c": b"4", "r/sub/b.old1": b"edited", "r/.simlab-settings": b"my work"}  # fmt: skip
    assert names("r") == [".simlab-settings", "a", "simlab-files.json", "sub"]


def test_only_unfinished_files_whose_run_has_ended_are_cleared(run, write):
    dead, elsewhere, long_ago = (f".simlab-{digit * 16}" for digit in "012")
    for name in (f"{dead}.csv", f"{elsewhere}.csv", f"{elsewhere}.other.lock", f"{long_ago}.csv"):
        write(name, "half")
    os.utime(write(f"{long_ago}.other.lock", ""), (0, 0))
    with files.atomic("slow.txt") as scratch:
        scratch.write_text("under way")
        run(*SYNTH, "--out", "s.parquet")
    assert names() == [f"{elsewhere}.csv", f"{elsewhere}.other.lock", "s.parquet", "slow.txt"]
