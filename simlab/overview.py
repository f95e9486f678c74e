"""The list of commands that `simlab --help` prints. It imports nothing, as click alone would double the wait."""

# These are the headings. Under each are its commands, each with its module in `cli` and the first line of its help.
JOBS = {
    "Start from what you have": {
        "demo": ("sweep", "See a prediction beside a real server's timings."),
        "advise": ("advise", "Choose a draft length from an engine's log or a table of runs."),
        "tune": ("advise", "Find and time your engine's fastest speculative flags."),
        "estimate": ("estimate", "Estimate speedups from names, before anything is downloaded."),
    },
    "Make a trace, which is a recording that any setting can be replayed on": {
        "record": ("traces", "Record a trace by running a target and a drafter on prompts."),
        "import": ("traces", "Make traces from logs of every round, or from saved chats."),
        "synth": ("traces", "Make up a trace with an acceptance that you choose."),
    },
    "Predict speedups from a trace": {
        "replay": ("replay", "Predict the speedup of one policy."),
        "sweep": ("sweep", "Predict the speedups of many settings, and rank them."),
        "recommend": ("advise", "Find the best setting for an engine, and print its flags."),
        "load": ("load", "Predict a busy server's throughput and latency."),
        "report": ("sweep", "Write a results section: a page, figures, tables and data."),
    },
    "Describe the hardware to predict for": {
        "hardware": ("hardware", "List the profiles, devices and models, or describe one."),
        "profile": ("hardware", "Make a hardware profile by measuring, reading or estimating."),
    },
    "Check predictions by running the models": {
        "validate": ("live", "Measure real speedups, and set the predictions beside them."),
        "generate": ("live", "Generate text with speculative decoding, and time it."),
        "check-device": ("live", "Check that recording and real decoding agree on your GPU."),
    },
    "Study policies, the rules that decide when to stop drafting": {
        "policies": ("replay", "List the built-in policies, with their rules and parameters."),
        "show": ("replay", "Print a request's text, with what was accepted and rejected."),
        "tokens": ("replay", "Write a table of every drafted token and what became of it."),
        "fit": ("replay", "Fit a policy's parameters to a trace."),
    },
    "Work with trace files": {
        "info": ("traces", "Check and describe a trace, or list the bundled traces."),
        "select": ("traces", "Copy some of a trace's requests or vocabulary into a new trace."),
        "merge": ("traces", "Join the parts that `record --shard` wrote into one trace."),
        "export": ("traces", "Write a trace as JSON Lines, for other programs to read."),
    },
}
_TOP = """Usage: simlab [OPTIONS] COMMAND [ARGS]...

  Find what speedup speculative decoding would give you, and with which settings.

  If you are new to simlab, run `simlab demo`. It needs no model.

Options:
  --version   Show the version and exit.
  -h, --help  Show this message and exit."""
_END = "  `simlab COMMAND --help` describes a command, with an example."


def overview(added: dict[str, str] | None = None) -> str:
    """Return the page. `added` has the first line of each command that a program has added."""
    sections = {job: {name: line for name, (_, line) in commands.items()} for job, commands in JOBS.items()}
    sections |= {"Other commands": added} if added else {}
    width = max(len(name) for lines in sections.values() for name in lines)
    listed = (
        "\n".join([f"{heading}:", *(f"  {name:{width}}  {line}" for name, line in lines.items())])
        for heading, lines in sections.items()
    )
    return "\n\n".join([_TOP, *listed, _END])
