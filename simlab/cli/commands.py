"""Every command, by the job that it does. A command's module is imported only when the command is needed."""

from collections import UserDict
from importlib import import_module
from typing import Any

import click

from simlab.cli.guard import guard_files

# The headings of `simlab --help`. Under each are its commands, with the module of this package that defines them.
JOBS = {
    "Start from what you have": {"demo": "report", "advise": "advise", "tune": "tune", "estimate": "advise"},
    "Make a trace, which is a recording that any setting can be replayed on": {
        "record": "traces", "import": "traces", "synth": "traces",
    },
    "Predict speedups from a trace": {
        "replay": "replay", "sweep": "sweep", "recommend": "recommend", "load": "load", "report": "report",
    },
    "Describe the hardware to predict for": {"hardware": "hardware", "profile": "hardware"},
    "Check predictions by running the models": {"validate": "live", "generate": "live", "check-device": "live"},
    "Study policies, the rules that decide when to stop drafting": {
        "policies": "policies", "show": "replay", "tokens": "policies", "fit": "policies",
    },
    "Work with trace files": {"info": "traces", "select": "traces", "merge": "traces", "export": "traces"},
}  # fmt: skip


class Commands(UserDict[str, Any]):
    """The commands by name. Until one is asked for, only its module's name is held."""

    def __init__(self) -> None:
        super().__init__({name: module for commands in JOBS.values() for name, module in commands.items()})

    def __getitem__(self, name: str) -> click.Command:
        if isinstance(self.data[name], str):
            defined = vars(import_module(f"simlab.cli.{self.data[name]}")).values()
            self.data[name] = guard_files(next(c for c in defined if isinstance(c, click.Command) and c.name == name))
        return self.data[name]
