"""A stand-in for llama-server whose clock follows a formula, and which can be told to fail.

Its tokens are bytes. Its target copies earlier text where it can, and otherwise writes letters drawn from a hash. Its
drafter agrees with that 70% of the time. FAKE_FAULT names a fault, and FAKE_LOG a file for each start's details.
"""

import json
import math
import os
import signal
import sys
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HELP = """----- common params -----

-t,    --threads N                      number of CPU threads (default: -1)
-c,    --ctx-size N                     size of the prompt context (default: 0)
-ngl,  --gpu-layers, --n-gpu-layers N   max. number of layers to store in VRAM
--spec-draft-ngl, -ngld N               the same for the draft model
--lora FNAME                            path to LoRA adapter
-m,    --model FNAME                    model path to load
--host HOST                             ip address to listen
                                        (env: LLAMA_ARG_HOST)
--port PORT                             port to listen
-np,   --parallel N                     number of server slots (default: -1, -1 = auto)
--spec-draft-model, -md, --model-draft FNAME
                                        draft model for speculative decoding (default: unused)
--spec-draft-n-max N                    number of tokens to draft (default: 3)
--spec-draft-n-min N                    minimum number of draft tokens
                                        (default: 0)
--spec-draft-p-min, --draft-p-min P     minimum probability (default: 0.00)
--spec-type none,draft-simple,draft-eagle3,draft-mtp,ngram-simple
                                        comma-separated list of types (default: none)
                                        (env: LLAMA_ARG_SPEC_TYPE)
--spec-ngram-simple-size-n N            length of lookup n-gram (default: 12)
--spec-ngram-simple-size-m N            length of draft m-gram (default: 48)
--draft, --draft-max N                  the argument has been removed. use --spec-draft-n-max
"""
FAULT = os.environ.get("FAKE_FAULT", "")
FLAGS = dict(zip(sys.argv[1::2], sys.argv[2::2]))
IS_DRAFTER = "drafter" in FLAGS.get("-m", "")
DRAFT_MS, FIXED_MS, RIGHT = 2.0, 1.5, 0.7


def verify_ms(width):
    return 20 + (30 if FAULT == "steep" else 1) * (width - 1) + 6 * (width > 6)


def catchup_ms(width):
    return DRAFT_MS + 0.1 * (width - 1)


def chance(context, salt):
    return zlib.crc32(bytes(context[-12:]) + salt) / 2**32


def copied(context, n, m):
    at = bytes(context[:-1]).rfind(bytes(context[-n:]))
    return context[at + n : -1][:m] if at >= 0 and len(context) > n else []


def target(context):
    return next(iter(copied(context, 24, 1)), 97 + int(chance(context, b"target") * 26))


def drafter(context):
    """Its token, and its confidence, which is lower where it is wrong."""
    draw = chance(context, b"drafter") if not copied(context, 24, 1) else 0
    return (target(context) if draw < RIGHT else 63), 1 - 0.7 * draw


def draft_for(context, room):
    """The draft, and the time that it took."""
    kinds, draft = FLAGS.get("--spec-type", "") * (FAULT != "mismatch"), []
    if "ngram-simple" in kinds:
        n, m = int(FLAGS["--spec-ngram-simple-size-n"]), int(FLAGS["--spec-ngram-simple-size-m"])
        draft = found if len(found := copied(context, n, m)) >= n and len(context) > n + m + 2 else []
    passes, draft = 0, draft[:room]
    for _ in range(min(int(FLAGS.get("--spec-draft-n-max", 3)), room) if "draft-" in kinds and not draft else 0):
        (token, confidence), passes = drafter(context + draft), passes + 1
        if confidence < float(FLAGS.get("--spec-draft-p-min", 0)):
            break
        draft.append(token)
    return draft, (passes * DRAFT_MS + catchup_ms(len(draft) + 1) + FIXED_MS) * ("draft-" in kinds)


def chunks(body, cache):
    """One for each token, with the running totals."""
    context, budget = list(body["prompt"]), body["n_predict"]
    shared = len(os.path.commonprefix([cache, context[:-1]])) if body.get("cache_prompt") else 0
    new = len(context) - shared
    totals = {"prompt_n": new, "prompt_ms": (catchup_ms if IS_DRAFTER else verify_ms)(new), "predicted_n": 0}
    totals |= {"predicted_ms": 0.001, "draft_n": 0, "draft_n_accepted": 0}
    while totals["predicted_n"] < budget:
        draft, ms = draft_for(context, budget - totals["predicted_n"] - 1) if totals["predicted_n"] else ([], 0)
        totals["predicted_ms"] += (DRAFT_MS if IS_DRAFTER else ms + verify_ms(len(draft) + 1)) * bool(totals["predicted_n"])  # fmt: skip
        emitted = []
        for guess in [*draft, None]:
            emitted.append(drafter(context) if IS_DRAFTER else (target(context), 1))
            context.append(emitted[-1][0])
            if guess != context[-1]:
                break
        totals["draft_n"] += len(draft)
        totals["draft_n_accepted"] += len(emitted) - 1
        for token, confidence in emitted:
            totals["predicted_n"] += 1
            odds = [
                {"id": token, "logprob": math.log(confidence)},
                {"id": 0, "logprob": math.log(1.000001 - confidence)},
            ]
            ending = {"timings": dict(totals), "stop": totals["predicted_n"] == budget}
            yield {"id": token, "tokens": [token], "top_logprobs": odds} | ending
    cache[:] = context[:-1]


class Handler(BaseHTTPRequestHandler):
    cache, completions = [], 0

    def log_message(self, *arguments):
        pass

    def send(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.send(json.dumps({"default_generation_settings": {"n_ctx": int(FLAGS.get("-c", 4096))}}))

    def do_POST(self):
        assert self.headers["Authorization"] == f"Bearer {os.environ['LLAMA_API_KEY']}"
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.send(json.dumps({"tokens": list(body["content"].encode())}))
        if self.path == "/detokenize":
            return self.send(json.dumps({"content": bytes(body["tokens"]).decode(errors="replace")}))
        Handler.completions += 1
        if Handler.completions == 3 and FAULT == "hang":
            Path(os.environ["FAKE_LOG"]).with_name("hanging").touch()
            time.sleep(600)
        if Handler.completions == 3 and FAULT == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        each = list(chunks(body, self.cache))
        if body.get("stream"):
            return self.send("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in each))
        reply = {"tokens": [chunk["id"] for chunk in each], "completion_probabilities": each, "stop": True}
        return self.send(json.dumps(reply | {"timings": each[-1]["timings"]}))


if __name__ == "__main__":
    if sys.argv[1] in ("--help", "--version"):
        print(
            "version: 1 (fake)" if sys.argv[1] == "--version" else HELP.replace("draft-simple," * (FAULT == "old"), "")
        )
        sys.exit()
    with Path(os.environ["FAKE_LOG"]).open("a") as log:
        names = [name for name in os.environ if name.startswith("LLAMA_ARG")]
        print(json.dumps({"pid": os.getpid(), "flags": FLAGS, "environment": names}), file=log)
    if FAULT == "memory":
        sys.exit("ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory")
    if FAULT == "mismatch":
        print("the target and draft vocabs are not compatible", file=sys.stderr, flush=True)
    ThreadingHTTPServer((FLAGS["--host"], int(FLAGS["--port"])), Handler).serve_forever()
