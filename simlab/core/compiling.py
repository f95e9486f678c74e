"""Compiles functions with numba, once a job has shown that it pays.

Starting numba takes longer than a small replay does as plain Python, and compiling takes longer still. So nothing here
imports numba before machine code is needed. A job calls `worth_compiling` once, with the work that it has ahead.
The results are the same either way. The variable SIMLAB_COMPILE, set to "always" or "never", overrides the decision.
"""

import contextlib
import functools
import hashlib
import os
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from simlab.core.notes import notify

_START_S = 0.4  # This is the time to import numba and load a first function from its cache.
_COMPILE_S = 1.5  # This is the time to compile a loop that is in no cache.
_COMPILED_SOURCES = ("policies", "drafters", "simulation", "core/limits.py")
_UNCACHED = "Compiled code cannot be kept, so every run compiles it again. Set NUMBA_CACHE_DIR to a folder with room."

# Every compilation takes this lock before numba's own, since two threads that took them in turn could deadlock.
_lock = threading.RLock()
_unregistered: list[tuple[Callable[..., Any], dict[str, Any]]] = []  # `jitable` functions wait here for numba.
_is_started = False  # This is set once the process has turned to machine code.
_interpreted_s: dict[str, float] = defaultdict(float)  # This is each loop's work so far, in seconds as Python.
_is_forced = ContextVar("is_forced", default=False)


def _override() -> bool | None:
    return _is_forced.get() or {"always": True, "never": False}.get(os.environ.get("SIMLAB_COMPILE", ""))


@contextlib.contextmanager
def always() -> Iterator[None]:
    """Compile every job within this block, however small it is, so that compiled code can be timed."""
    token = _is_forced.set(True)
    try:
        yield
    finally:
        _is_forced.reset(token)


def worth_compiling(loops: Mapping[str, float], is_cached: Callable[[str], bool]) -> set[str]:
    """Choose which of a job's loops to compile, from the seconds that each would take as Python.

    Earlier jobs count too, so many small ones end up compiled. The small functions round a loop are compiled with it.
    """
    global _is_started
    if (override := _override()) is not None:
        return set(loops) if override else set()
    for name, seconds in loops.items():
        _interpreted_s[name] += seconds
    is_large = sum(_interpreted_s[name] for name in loops) > _COMPILE_S * len(loops)
    may_load = _is_started or sum(_interpreted_s.values()) > _START_S
    chosen = {name for name in loops if is_large or _interpreted_s[name] > _COMPILE_S or (may_load and is_cached(name))}
    _is_started = _is_started or bool(chosen)
    return chosen


@functools.cache
def _version() -> str:
    """Return a hash of all the source that can go into machine code.

    numba drops cached code only when the function's own file changes, though that code also holds the functions and
    constants that the file imports. So every cached function has this hash in its name.
    """
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for part in (package / name for name in _COMPILED_SOURCES):
        for path in [part] if part.is_file() else sorted(part.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def renamed(function: Any, name: str, scope: dict[str, Any] | None = None) -> Any:
    """Return a copy of a function under another name, which keeps its machine code apart. `scope` is its globals."""
    twin = types.FunctionType(
        function.__code__, scope or function.__globals__, name, function.__defaults__, function.__closure__
    )
    twin.__qualname__ = name
    return twin


def functions_from(bodies: Mapping[str, list[str]], scope: dict[str, Any]) -> dict[str, Any]:
    """Define functions in `scope` from their heads and their lines, and return them by name.

    numba can neither set an attribute by its name nor pick a function by its index, so such code is written out.
    """
    exec("".join(f"def {head}:\n    " + "\n    ".join(lines) + "\n" for head, lines in bodies.items()), scope)
    return {name: scope[name] for name in (head.partition("(")[0] for head in bodies)}


@functools.cache
def _register_compilables() -> None:
    """Make compiled code treat a `Compilable` as its dispatcher."""
    import numba
    from numba.extending import typeof_impl

    typeof_impl.register(Compilable)(lambda compilable, context: numba.typeof(compilable.dispatcher))


def _register_jitables() -> None:
    from numba.extending import register_jitable

    while _unregistered:
        function, options = _unregistered.pop()
        register_jitable(**{"inline": "never"} | options)(function)


def jitable(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Mark a plain Python function that compiled code may call too, as numba's `register_jitable` does."""
    if function is None:
        return functools.partial(jitable, **options)
    _unregistered.append((function, options))
    return function


def _cached_files(folder: str | Path | None, name: str) -> list[Path]:
    """Return the files in this folder of the cache that hold functions whose names begin with `name`."""
    return list(Path(folder).glob(f"*.{name}*_{_version()}-*.nb?")) if folder else []


class _NoBlas(contextlib.AbstractContextManager[None]):
    """Within this block, the thread that entered it cannot import `scipy.linalg` for the first time.

    numba imports that as it starts, only to see whether BLAS is there. That takes a tenth of a large sweep's time, and
    nothing that simlab compiles uses BLAS.
    """

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        sys.meta_path = [self, *sys.meta_path]  # Another thread may be going through the old list.

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == "scipy.linalg" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name)

    def __exit__(self, *error: object) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def _guard(dispatcher: Any, name: str) -> None:
    """Make the dispatcher compile under the lock, replace a damaged cache, and do without one that is unwritable."""
    from filelock import FileLock

    compile_or_load = dispatcher.compile

    def guarded(signature: Any) -> Any:
        with _lock, _NoBlas(), contextlib.ExitStack() as stack:
            if not dispatcher.stats.cache_path:
                return compile_or_load(signature)
            # Two processes that save at once could pick one file name for the code of different signatures.
            with contextlib.suppress(OSError):
                stack.enter_context(FileLock(Path(dispatcher.stats.cache_path, f"{name}.lock"), timeout=120))
            for attempt in range(2):
                try:
                    return compile_or_load(signature)
                except OSError:  # The code is compiled, but it could not be saved.
                    notify("uncached", _UNCACHED, severity="info")
                except Exception:  # A damaged file can raise nearly anything.
                    if attempt or not _cached_files(dispatcher.stats.cache_path, name):
                        raise
                with contextlib.suppress(OSError):
                    for path in _cached_files(dispatcher.stats.cache_path, name):
                        path.unlink()
            return compile_or_load(signature)

    dispatcher.compile = guarded


class Compilable:
    """A function that `njit` has wrapped. Python and compiled code call it alike."""

    def __init__(self, function: Callable[..., Any], cache: bool, interprets: bool, options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self.py_func, self._cache, self._interprets, self._options = function, cache, interprets, options
        self._dispatcher: Any = None

    @property
    def dispatcher(self) -> Any:
        """The function's numba dispatcher, which compiles it or loads it from the cache on the first call."""
        if self._dispatcher is None:
            with _lock:
                self._dispatcher = self._dispatcher or self._new_dispatcher()
        return self._dispatcher

    def _new_dispatcher(self) -> Any:
        import numba

        _register_compilables()
        _register_jitables()
        name, dispatcher = self.py_func.__name__, None
        if numba.config.DISABLE_JIT:
            return self.py_func
        if self._cache:
            try:
                dispatcher = numba.njit(renamed(self.py_func, f"{name}_{_version()}"), cache=True, **self._options)
            except RuntimeError:  # Neither the installation nor the home folder can be written to.
                notify("uncached", _UNCACHED, severity="info")
        dispatcher = dispatcher or numba.njit(self.py_func, **self._options)
        _guard(dispatcher, name)
        return dispatcher

    def has_cached(self, name: str) -> bool:
        """Return whether the cache holds a function from this one's folder whose name begins with `name`."""
        # numba keeps its code beside the source if it may. Looking there first spares a job that finds nothing the
        # import of numba.
        beside = Path(self.py_func.__code__.co_filename).with_name("__pycache__")
        is_beside = not os.environ.get("NUMBA_CACHE_DIR") and os.access(beside, os.W_OK)
        return bool(_cached_files(beside if is_beside else self.dispatcher.stats.cache_path, name))

    # numba reads this attribute of any function that compiled code calls.
    targetoptions = property(lambda self: self.dispatcher.targetoptions)

    def __call__(self, *arguments: Any) -> Any:
        global _is_started
        if not self._interprets:
            _is_started = True
        elif not (_is_started if (override := _override()) is None else override):
            # numpy works on an int32 in 32 bits, and numba in 64. Where that matters, the machine code answers.
            with contextlib.suppress(FloatingPointError, OverflowError), np.errstate(over="raise"):
                return self.py_func(*arguments)
        return self.dispatcher(*arguments)

    def __reduce__(self) -> str:
        return self.py_func.__qualname__  # It is pickled by name, as a function is.


def njit(
    function: Callable[..., Any] | None = None, *, cache: bool = False, interprets: bool = False, **options: Any
) -> Any:
    """Wrap a function as numba's `njit` does, but import numba only when the function is first called.

    `interprets` says that the function gives the same result as plain Python, and may be run twice. It then runs as
    Python until this process turns to machine code. What it calls must be `jitable`.
    """
    if function is None:
        return functools.partial(njit, cache=cache, interprets=interprets, **options)
    return Compilable(function, cache, interprets, options)
