"""The n-gram drafters' replay against a real llama-server on loopback, request by request.

    python benchmarks/llamacpp_ngrams.py llama/bin SmolLM2-135M-Instruct.gguf [--out tests/data/llamacpp/ngrams.json.gz]

Each drafter gets a fresh server with one slot, and the same edits of code in a row. The tokens that the server returns
are replayed, and each request's drafted and accepted counts are compared. `gguf_files.py` writes such a GGUF file.

With `--head HEAD.gguf` it instead runs ngram-mod in front of the EAGLE-3 head of the bundled trace, on that trace's
first requests. Both files must then be the float32 ones that `llamacpp_head.py` writes.
"""

import argparse
import gzip
import itertools
import json
import shlex
import sys
from pathlib import Path

from common import SMALL, server
from tokenizers import Tokenizer

import simlab
from simlab.drafters.specs import drafter_for
from simlab.drafters.stack import parts_of

DRAFTERS = [
    "ngram-simple",
    "ngram-simple:n=3,m=8",
    "ngram-map-k",
    "ngram-map-k:n=2,m=12",
    "ngram-mod",
    "ngram-mod:match=2,min=2,max=24",
    "ngram-simple:n=8,m=16+ngram-map-k:n=3,m=6+ngram-mod:match=2,min=1,max=12",
]
STOCK = """def add_item(stock, name, count):
    if count <= 0:
        raise ValueError("count must be positive")
    stock[name] = stock.get(name, 0) + count
    return stock[name]


def remove_item(stock, name, count):
    if count <= 0:
        raise ValueError("count must be positive")
    if stock.get(name, 0) < count:
        raise KeyError(name)
    stock[name] = stock[name] - count
    return stock[name]
"""
QUEUE = """class Queue:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        if not self.items:
            raise IndexError("the queue is empty")
        return self.items.pop(0)
"""
# What is asked, of which code, and how the answer starts. With no code, it is the next turn of the same chat.
EDITS = [
    ("Rename count to amount.", STOCK, "def add_item(stock, name, amount):"),
    ("Now add type hints.", None, "def add_item(stock: dict,"),
    ("Rename items to waiting.", QUEUE, "class Queue:\n    def __init__(self):\n        self.waiting"),
    ("Rename stock to shelf.", STOCK, "def add_item(shelf,"),
    ("Add a method that gives the length.", QUEUE, "class Queue:"),
    ("Now make it a stack.", None, "class Stack:"),
    ("Rename count to amount.", STOCK, "def add_item(stock, name, amount):"),
]
EOS = 2


def flags_of(spec: str) -> str:
    parts = parts_of(drafter_for(simlab.Header(kind="tokens"), spec))
    options = (f"{flag} {value}" for part in parts for flag, value in part.engine_options("llamacpp").items())
    return " ".join(["--spec-type", ",".join(part.name for part in parts), *options])


def run(binaries: Path, model: Path, spec: str, budget: int) -> list[dict]:
    tokenizer, requests, last = Tokenizer.from_pretrained(SMALL), [], []
    with server(binaries, model, f"-t 1 {flags_of(spec)}") as running:
        for ask, code, start in EDITS:
            turn = f"```python\n{code}```\n{ask} Give the whole file." if code else ask
            text = f"<|im_start|>user\n{turn}<|im_end|>\n<|im_start|>assistant\n```python\n{start}"
            prompt = ([] if code else last) + tokenizer.encode(text).ids
            answer = running.complete(prompt, budget, False).fields
            counts = {
                "drafted": answer["timings"].get("draft_n", 0),
                "accepted": answer["timings"].get("draft_n_accepted", 0),
            }
            requests.append({"prompt": prompt, "output": answer["tokens"], **counts})
            last = prompt + answer["tokens"]
    return requests


def replayed(spec: str, budget: int, requests: list[dict]) -> list[tuple[int, int]]:
    rows = [{"id": str(i), "prompt": r["prompt"], "output": r["output"]} for i, r in enumerate(requests)]
    trace = simlab.Trace.from_requests({"kind": "tokens", "eos": [EOS], "max_new_tokens": budget}, rows)
    return counts_of(simlab.replay(trace, "static:k=1024", target_ms=1, drafter=spec, engine="llamacpp"))


def counts_of(result: simlab.Replay) -> list[tuple[int, int]]:
    sums = result.rounds.groupby("id", sort=False)[["drafted", "accepted"]].sum()
    return list(sums.itertuples(index=False, name=None))


def with_head(binaries: Path, model: Path, head: Path, count: int = 6) -> None:
    copier, whole = "ngram-mod:match=2,min=2,max=6", simlab.load_trace("smollm2-135m-eagle3")
    requests = list(itertools.islice(whole.requests(), count))
    flags = flags_of(copier).replace("ngram-mod ", "ngram-mod,draft-eagle3 ", 1)
    flags += f" -md {shlex.quote(str(head))} --spec-draft-n-max 3 --spec-draft-p-min 0 -t 1 -fa off"
    flags += "".join(f" -{cache} f32" for cache in ("ctk", "ctv", "ctkd", "ctvd"))
    with server(binaries, model, flags) as running:
        answers = [
            running.complete(request["prompt"], whole.header.max_new_tokens, False).fields for request in requests
        ]
    result = simlab.replay(
        simlab.Trace.from_requests(whole.header, requests),
        "static:k=64",
        "a6000-qwen2.5-7b",
        drafter=f"{copier}+recorded:max=3",
        engine="llamacpp",
    )
    theirs, ours = [(a["timings"]["draft_n"], a["timings"]["draft_n_accepted"]) for a in answers], counts_of(result)
    same = sum(answer["tokens"] == request["output"] for answer, request in zip(answers, requests))
    print(f"{same} of {count} outputs as recorded\n  server {theirs}\n  replay {ours}\n{result.shares.iloc[:, :5]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--drafter", action="append")
    parser.add_argument("--tokens", type=int, default=130)
    parser.add_argument("--out", type=Path, help="Keep the server's tokens and counts.")
    parser.add_argument("--head", type=Path)
    args = parser.parse_args()
    if args.head:
        with_head(args.binaries, args.model, args.head)
        return
    lines, differing = [], 0
    for spec in args.drafter or DRAFTERS:
        requests = run(args.binaries, args.model, spec, args.tokens)
        theirs, ours = [(r["drafted"], r["accepted"]) for r in requests], replayed(spec, args.tokens, requests)
        differing += sum(one != other for one, other in zip(theirs, ours))
        print(f"{spec}\n  server {theirs}\n  replay {ours}", flush=True)
        lines.append({"drafter": spec, "eos": [EOS], "max_new_tokens": args.tokens, "requests": requests})
    if args.out:
        args.out.write_bytes(gzip.compress(json.dumps(lines).encode(), mtime=0))
    print(f"{differing} of {len(lines) * len(EDITS)} requests differ.")
    sys.exit(differing > 0)


if __name__ == "__main__":
    main()
