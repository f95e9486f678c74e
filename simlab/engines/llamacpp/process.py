"""A llama-server process that simlab starts on loopback and always stops."""

import math
import secrets
from collections.abc import Sequence
from typing import Any

from simlab.core.files import PathLike
from simlab.core.limits import MAX_BATCH_SIZE
from simlab.engines.llamacpp.build import Build
from simlab.engines.remote.client import Client
from simlab.engines.remote.process import LOOPBACK, ServerProcess, free_port


class LlamaServer(ServerProcess):
    memory_cure = "Lower -c or -ngl, or use smaller files."

    def __init__(self, build: Build, model: PathLike, flags: Sequence[str] = (), deadline_s: float = math.inf) -> None:
        super().__init__(f"llama-server, on {model},", deadline_s)
        self._build, self._model, self._flags = build, model, flags

    def _prepare(self) -> dict[str, Any]:
        port = free_port()
        Client.__init__(self, f"http://{LOOPBACK}:{port}", in_flight=MAX_BATCH_SIZE)
        self._key = secrets.token_hex(16)  # The key keeps the machine's other users, and web pages, from calling it.
        words = [self._build.program, "-m", self._model, *self._flags, "--host", LOOPBACK, "--port", str(port)]
        return {"args": words, "env": self._build.environment() | {"LLAMA_API_KEY": self._key}}
