"""Runs tests on the oldest version of each dependency that pyproject.toml allows.

    python benchmarks/lower_bounds.py FOLDER [--extras] [PYTEST ARGUMENTS]

It makes a virtual environment in FOLDER, or reuses the one that is there. Run it with the oldest Python that simlab
supports, because old versions have no wheels for a new one.

By default, the core dependencies are old, and the quick tests run. With --extras, those of `record` and `cluster` are
old instead, since transformers needs newer core ones, and every test runs. That torch takes 5 GB on Linux.
"""

import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    folder, project = Path(sys.argv[1]).resolve(), tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    core, extras = project["dependencies"], project["optional-dependencies"]
    arguments = [argument for argument in sys.argv[2:] if argument != "--extras"]
    if "--extras" in sys.argv:
        old, others = extras["record"] + extras["cluster"], core + extras["dev"]
    else:
        old, others, arguments = core, extras["test"], ["--quick", *arguments]
    install = [python, "-m", "pip", "install", "--quiet", "--only-binary", ":all:"]
    for command in (
        [*install, *(requirement.replace(">=", "==") for requirement in old), *others],
        [*install, "--no-deps", "--editable", ROOT],
        [python, "-m", "pytest", "--quiet", *arguments],
    ):
        if status := subprocess.run(command, cwd=ROOT).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
