"""A target and its drafter as GGUF files, with the build and the flags that run them."""

import contextlib
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike
from simlab.drafters.methods import METHODS
from simlab.engines import shell
from simlab.engines.base import Drafting
from simlab.engines.llamacpp import ENGINE
from simlab.engines.llamacpp.build import Build, ServerFlags
from simlab.engines.llamacpp.gguf import Gguf, is_gguf
from simlab.engines.llamacpp.process import LlamaServer
from simlab.engines.remote.server import LlamaCppServer
from simlab.engines.remote.tokenizer import RemoteTokenizer
from simlab.hardware.shapes.head import TARGET_MTP


def _read(model: Any, flag: str) -> Gguf:
    if not is_gguf(model):
        cause = "is missing" if model is None else f"is '{model}'"
        raise SimlabError(f"llama.cpp needs every model as a file whose name ends in .gguf, but {flag} {cause}.")
    return Gguf.read(model)


class GgufServer(LlamaCppServer):
    """A llama-server that simlab has started on this file."""

    client: LlamaServer

    def __init__(self, process: LlamaServer, model: Gguf) -> None:
        super().__init__(process, {"id": model.name, "meta": {"n_vocab": model.vocab_size}})


class Models:
    """A pair to serve. `method` is the drafter's, read from its file unless given, and None without a drafter."""

    def __init__(
        self,
        target: PathLike,
        drafter: PathLike | None = None,
        llamacpp: PathLike | None = None,
        server_flags: ServerFlags = (),
        method: str | None = None,
    ) -> None:
        self.target = _read(target, "--target")
        self.drafter = None if drafter in (None, TARGET_MTP) else _read(drafter, "--drafter")
        if self.target.head_method:
            raise SimlabError(f"{target} is a head. Give it as --drafter, and the model that it serves as --target.")
        if drafter == TARGET_MTP and not self.target.has_mtp:
            raise SimlabError(f"{target} holds no MTP layers. Many conversions leave them out.")
        if method and (drafter is None or not METHODS.named(method).cost.passes):
            raise SimlabError("--method says what kind of model --drafter is. The n-gram drafters are always tried.")
        self.method = method or (None if drafter is None else self._method_of(self.drafter))
        self.build = Build(llamacpp)
        self.flags = self.build.checked(server_flags)
        if self.method and (missing := self.build.lacks(self.settings_at(1))):
            raise SimlabError(
                f"{self.build.program} (version {self.build.version}) has no {missing}, which this drafter needs. "
                "Install a newer llama.cpp."
            )

    def _method_of(self, drafter: Gguf | None) -> str:
        if drafter is None:
            return TARGET_MTP
        # An MTP file that is kept apart from its target repeats the target's sizes.
        width, layers = f"{drafter.architecture}.embedding_length", f"{drafter.architecture}.block_count"
        if drafter.has_mtp and drafter.count(width) == self.target.count(width):
            return TARGET_MTP if (drafter.count(layers) or 0) >= (self.target.count(layers) or 0) else "draft_model"
        return drafter.head_method or "draft_model"

    @property
    def has_draft_model(self) -> bool:
        return self.method == "draft_model"

    @property
    def has_head(self) -> bool:
        return self.method is not None and not self.has_draft_model

    @property
    def drafting(self) -> Drafting:
        assert self.method
        return Drafting(self.method, str(self.drafter.path) if self.drafter else None)

    def settings_at(self, k: int, p_min: float = 0) -> str:
        return ENGINE.settings_at(k, self.drafting, p_min)

    def command(self, settings: str = "") -> str:
        """Return the command that a user types to start the same server as `serve` does."""
        program = self.build.program
        name = program.name if shutil.which(program.name) == str(program) else str(program)
        return shell.join([name, "-m", str(self.target.path), *self.flags, *shell.split(settings)])

    @contextlib.contextmanager
    def _started(self, model: Gguf, flags: list[str], deadline_s: float) -> Iterator[GgufServer]:
        with LlamaServer(self.build, model.path, flags, deadline_s) as process:
            yield GgufServer(process, model)

    def serve(self, settings: str = "", deadline_s: float = math.inf) -> AbstractContextManager[GgufServer]:
        return self._started(self.target, [*self.flags, *shell.split(settings)], deadline_s)

    def serve_drafter(self, deadline_s: float = math.inf) -> AbstractContextManager[GgufServer]:
        """Return a server of the draft model alone."""
        assert self.drafter
        return self._started(self.drafter, self.build.for_drafter(self.flags), deadline_s)

    def check_pair(self, deadline_s: float = math.inf) -> None:
        """Refuse a drafter that does not draft. A server that cannot use its drafter goes on without it."""
        if self.method is None:
            return
        with self.serve(self.settings_at(2), deadline_s) as server:
            if server.timing(server.complete(server.tokenize("One, two, three,"), 4, False, ignore_eos=True)).drafted:
                return
            complaints = server.client.complaints()
        drafter = self.drafter or self.target
        sizes = (self.target.vocab_size or 0, drafter.vocab_size or 0)
        cause = f"Their vocabularies have {sizes[0]:,} and {sizes[1]:,} tokens. " if sizes[0] != sizes[1] else ""
        log = f" The server's log says:{complaints}" if complaints else ""
        raise SimlabError(
            f"llama-server loads {drafter.name} beside {self.target.name}, but drafts nothing with it. "
            f"{cause}Use a drafter with the target's tokenizer.{log}"
        )

    def identity(self) -> dict[str, Any]:
        """Return all that must be unchanged for unfinished work to resume, such as each file's size and date."""
        stats = [file.path.stat() for file in (self.target, self.drafter) if file]
        files = [[stat.st_size, stat.st_mtime_ns] for stat in stats]
        return {"files": files, "method": self.method, "server_flags": self.flags, "llamacpp": self.build.version}


class ServerTokenizer(RemoteTokenizer):
    """The tokenizer and chat template of a server that simlab has started on this file."""

    def __init__(self, server: GgufServer, model: Gguf, flags: Sequence[str] = ()) -> None:
        super().__init__(server)
        # With no template from the model or the user, the server would fall back on a built-in one.
        if not (model.has_chat_template or any(word.startswith("--chat-template") for word in flags)):
            self.chat_template = None
