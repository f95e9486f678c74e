"""The one way in which simlab calls a server. It contacts only the address given, and never shows the key."""

import json
import os
from collections.abc import Iterator
from typing import Any, Self

import urllib3

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_REPLY_BYTES

SERVED = "served"  # As a drafter's name, this means the server's own.
_BUSY = (408, 429, 502, 503, 504)
_CONNECT_S, _BACKOFF_S, _LONGEST_WAIT_S = 10, 0.5, 60


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


class Rejected(SimlabError):
    """The server answered with an error, whose HTTP status is `status`."""

    status = 0


class NoAnswer(SimlabError):
    """The server could not be reached, fell silent, or broke off its reply."""


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        return min(super().parse_retry_after(retry_after), _LONGEST_WAIT_S)


class Client:
    """Calls the server at `url`, with at most `in_flight` requests at once. It may be shared among threads.

    `key_variable` names the environment variable that holds the server's key.
    """

    retries = 5  # A busy server is asked again this often, after longer and longer waits.
    silent_s: float = 600  # A server that sends nothing for this long has hung.
    headers: dict[str, str] = {}  # These go with every request.

    def __init__(self, url: str, key_variable: str | None = None, in_flight: int = 8) -> None:
        try:
            address = urllib3.util.parse_url(url)
        except urllib3.exceptions.LocationParseError:
            address = None
        if not (address and is_url(url) and address.host) or address.auth or address.query:
            raise SimlabError(
                "A server's address looks like http://127.0.0.1:8000, with no password or query in it. For a key, "
                "name its environment variable with --api-key-env."
            )
        path = (address.path or "").rstrip("/")
        self._prefix = path.removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        self.url = f"{address.scheme}://{address.netloc}{self._prefix}"
        self._key = os.environ.get(key_variable, "").strip() if key_variable else ""
        if key_variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise SimlabError("--api-key-env must name an environment variable that holds the key.")
        self._pool = urllib3.connection_from_url(self.url, maxsize=in_flight, block=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Close the connections, so that no thread sends a further request."""
        self._pool.close()

    def _safe(self, text: object) -> str:
        """Return a short form of what a server or a library said, without the key, which a server may echo."""
        said = str(text)
        for form in filter(None, (self._key, json.dumps(self._key)[1:-1], self._key.replace("/", "\\/"))):
            said = said.replace(form, "[key]")
        return "".join(filter(str.isprintable, " ".join(said.split())))[:300]

    def _open(self, path: str, body: dict[str, Any] | None) -> urllib3.BaseHTTPResponse:
        headers = self.headers | {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        retries = _Retry(
            self.retries,
            connect=min(self.retries, 2),
            read=min(self.retries, 1),
            redirect=False,
            allowed_methods=None,
            status_forcelist=_BUSY,
            backoff_factor=_BACKOFF_S,
            raise_on_status=False,
        )
        timeout = urllib3.Timeout(connect=_CONNECT_S, read=self.silent_s)
        return self._pool.urlopen(
            method, self._prefix + path, data, headers, retries, redirect=False, timeout=timeout, preload_content=False
        )

    def _pieces(self, path: str, body: dict[str, Any] | None) -> Iterator[bytes]:
        """Yield a reply's bytes as they come."""
        try:
            response, size = self._open(path, body), 0
            try:
                if response.status != 200:
                    raise self._rejection(path, response.status, response.read(2**16).decode(errors="replace"))
                while piece := response.read1(2**16):
                    if (size := size + len(piece)) > MAX_REPLY_BYTES:
                        raise SimlabError(f"{self.url}{path} sent over {MAX_REPLY_BYTES >> 20} MiB, the limit.")
                    yield piece
            except BaseException:
                response.close()  # This makes the server drop a request that is still running.
                raise
            finally:
                response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", None) or error
            if isinstance(cause, urllib3.exceptions.ReadTimeoutError):
                raise NoAnswer(f"{self.url}{path} sent nothing for {self.silent_s:g} seconds.") from None
            said = self._safe(cause.__cause__ or cause).rstrip(".")
            raise NoAnswer(f"{self.url} did not answer {path}: {said}. Is the server running?") from None

    def _rejection(self, path: str, status: int, text: str) -> Rejected:
        step = ""
        if 300 <= status < 400:
            text, step = "a redirect", " simlab follows none, so give the final address."
        elif status in (401, 403):
            step = " Name the environment variable that holds its key with --api-key-env."
        elif status == 429:
            step = " It stayed busy, so try later, or with fewer requests at once."
        error = Rejected(f"{self.url}{path} answered {status}: {self._safe(text).rstrip('.')}.{step}")
        error.status = status
        return error

    def broken_off(self) -> SimlabError:
        """Return the error for a stream that has ended before its completion did."""
        return NoAnswer(f"{self.url} broke off a completion. Is the server running?")

    def _parsed(self, path: str, data: bytes) -> Any:
        text = data.decode(errors="replace")
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError):
            raise NoAnswer(f"{self.url}{path} answered with something other than JSON.") from None
        if isinstance(parsed, dict) and parsed.get("error"):  # A stream that has begun cannot change its status.
            raise self._rejection(path, 200, text)
        return parsed

    def text(self, path: str) -> str:
        return b"".join(self._pieces(path, None)).decode(errors="replace")

    def get(self, path: str) -> Any:
        return self._parsed(path, b"".join(self._pieces(path, None)))

    def post(self, path: str, **body: Any) -> Any:
        return self._parsed(path, b"".join(self._pieces(path, body)))

    def events(self, path: str, **body: Any) -> Iterator[Any]:
        """Yield each event of a streamed reply as it comes."""
        unfinished: list[bytes] = []
        for piece in self._pieces(path, body):
            *lines, rest = piece.split(b"\n")
            if lines:
                lines[0], unfinished = b"".join([*unfinished, lines[0]]), []
            unfinished.append(rest)
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    yield self._parsed(path, data)
