"""Seeds that are all the replies of one conversation with a server. tests/fuzzing.py damages them as any other JSON.

Each conversation is first held with a stand-in on loopback. Its replies are then handed to the client in the same order,
with no socket, and a route's last reply serves for any further request.
"""

import collections
import contextlib
import io
import itertools
import json
from functools import partial
from unittest import mock

import urllib3
from local_servers import FOLDER, Simulated, Stored
from timed_engine import STORED, Engine

import simlab
from simlab.engines.observed import observe
from simlab.engines.remote import streams
from simlab.engines.remote.client import Client
from simlab.engines.remote.server import connect

URL = "http://127.0.0.1:9"  # Nothing is sent to it.
REAL = {"prompts": FOLDER / "prompts.jsonl", "max_new_tokens": 16, "batch_size": 1}
CAT = {"prompts": ["Name a cat."], "max_new_tokens": 12, "depth": 3}
SHORT = {"prompts": ["Why?"], "max_new_tokens": 6, "depth": 2, "batch_size": 1}


def record(url, drafter=None, **options):
    trace = simlab.record(url, url if drafter == "itself" else drafter, **options)
    json.dumps(trace.header.fields(), allow_nan=False)
    return simlab.trace_info(trace), drafter and simlab.replay(trace, "static:k=1", draft_ms=1, target_ms=9).speedup


def profile(url, drafter=None):
    plan = {"repeats": 1, "widths": [2], "batch_sizes": [2], "context": 24, "long_context": 0}
    return simlab.estimate(0.5, simlab.profile_server(url, drafter, **plan), draft_ms=1, max_k=2)


def llamacpp_probes(url):
    """The stored stream is of two prompts, so it cannot answer a whole profile."""
    server = connect(url)
    return streams.drafter_of(server), streams.timed_together(server, [[1], [2]], 9), server.version


def llamacpp_stand_in():
    engine, stored = Engine(), STORED["llamacpp"]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for _, event in stored["events"])
    engine.fault = lambda path: stored["pages"].get(path, stream)
    return engine


def traffic_stand_in():
    engine = Engine()
    engine.fault = lambda path: (FOLDER / "vllm-traffic.prom").read_text()
    return engine


CONVERSATIONS = [
    (partial(Stored, "vllm-eagle3"), partial(record, drafter="served", method="eagle3", **REAL)),
    (partial(Stored, "llamacpp-target"), partial(record, drafter="served", **CAT)),
    (partial(Simulated, "vllm"), partial(record, drafter="itself", **SHORT)),
    (partial(Simulated, "sglang"), partial(record, drafter="itself", **SHORT)),
    (partial(Simulated, "sglang", "eagle3", 2), partial(record, drafter="served", **SHORT)),
    (partial(Engine, "vllm"), profile),
    (partial(Engine, "vllm", "draft_model", 2), partial(profile, drafter="served")),
    (partial(Engine, "sglang", "eagle3", 2), partial(profile, drafter="served")),
    (partial(Engine, "mlx", "draft_model", 2), partial(profile, drafter="served")),
    (llamacpp_stand_in, llamacpp_probes),
    (traffic_stand_in, observe),
]


@contextlib.contextmanager
def answering(answer):
    """Every request gets the status and the text that `answer` gives, and each chunk comes a millisecond later."""

    def opened(client, path, body):
        status, text = answer(client, path, body)
        return urllib3.HTTPResponse(io.BytesIO(text.encode(errors="replace")), status=status, preload_content=False)

    with (
        mock.patch.object(Client, "_open", opened),
        mock.patch.object(streams, "_now_ms", itertools.count().__next__),
        mock.patch.object(streams, "_SETTLING_S", 0),
    ):
        yield


def as_data(text):
    """A reply as the JSON that it holds, so that damage reaches its values. A page stays text."""
    if text.startswith("data:"):
        events = (line[5:] for line in text.splitlines() if line.startswith("data:") and "[DONE]" not in line)
        return {"events": dict(enumerate(map(json.loads, events)))}
    try:
        return {"json": json.loads(text)}
    except ValueError:
        return {
            "lines": dict(enumerate(line for line in text.splitlines() if "_bucket" not in line or "tokens" in line))
        }


def as_text(data):
    kind, value = next(iter(data.items()), ("json", None)) if isinstance(data, dict) else ("json", data)
    if kind == "json" or not isinstance(value, dict):
        return json.dumps(value)
    return "".join(f"{one}\n" if kind == "lines" else f"data: {json.dumps(one)}\n\n" for one in value.values())


def held(stand_in, talk):
    """The replies of one conversation, under their routes and numbers."""
    replies, turns, really_open = {}, collections.Counter(), Client._open

    def passed_on(client, path, body):
        response = really_open(client, path, body)
        text, turns[path] = response.read().decode(), turns[path] + 1
        response.release_conn()
        if response.status == 200:
            replies[f"{path} {turns[path]}"] = as_data(text)
        return response.status, text

    with stand_in() as server, answering(passed_on):
        talk(server.url)
    return json.dumps(replies).encode()


def reader(talk):
    def read_replies(path):
        try:
            replies, turns, latest = dict(json.loads(path.read_bytes())), collections.Counter(), {}
        except (ValueError, TypeError, RecursionError):  # The damage has hit what holds the replies.
            return None

        def stored(client, route, body):
            turns[route] += 1
            if (key := f"{route} {turns[route]}") in replies:
                latest[route] = 200, as_text(replies[key])
            return latest.get(route, (400, "Bad Request"))

        with answering(stored):
            return talk(URL)

    return read_replies


def conversations():
    """Each conversation's reader and replies."""
    return [(reader(talk), held(stand_in, talk)) for stand_in, talk in CONVERSATIONS]
