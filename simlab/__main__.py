"""The `simlab` program. It sets up the whole process, which the library and `simlab.cli.cli` never do."""

import gc
import os
import signal
import sys

from simlab.overview import overview


def _run() -> None:
    if sys.argv[1:] in (["--help"], ["-h"]):
        print(overview(), flush=True)
        return
    if sys.argv[1:2] in (["report"], ["demo"]):  # Its matrices are small, and BLAS's threads would spin on busy cores.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from simlab.cli import cli

    cli(prog_name="simlab")


def main() -> None:
    if sys.stdout is None:  # closed, as by >&-
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115, PTH123
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # These unwind as Ctrl-C does, which stops servers and removes scratch files. Under nohup, one is ignored.
    for stop in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    # Most of a short run is importing libraries, and much of that is the collector walking their objects.
    gc.set_threshold(500_000)
    # A worker needs the interpreter briefly between its compiled loops, and would wait 5 ms for it each time.
    sys.setswitchinterval(0.0002)
    try:
        _run()
    except OSError as error:  # of the system as a whole, such as a full disk under a library or under --help
        from simlab.cli.output import printable, silence_stdout

        silence_stdout()
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"Error: {printable(str(error))}")
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
