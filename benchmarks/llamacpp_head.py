"""Replay's counts for an EAGLE-3 head, against a real llama-server on loopback.

    pip install sentencepiece  # llama.cpp's converter imports it
    python benchmarks/train_eagle3.py HEAD
    python benchmarks/llamacpp_head.py HEAD LLAMACPP_SOURCE LLAMACPP_BINARIES WORK_DIR

It converts the head and SmolLM2-135M-Instruct to float32 GGUF files, records the head once on the first bundled
prompts, and runs those prompts on the server under each setting. The server must be new enough to run EAGLE-3.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import PROMPTS, SMALL, server
from huggingface_hub import snapshot_download

import simlab

SETTINGS = [(2, 0), (5, 0), (8, 0.5)]  # n-max and p-min


def convert(source: Path, model: Path, out: Path, *flags) -> Path:
    if not out.exists():
        script = [sys.executable, source / "convert_hf_to_gguf.py"]
        subprocess.run([*script, model, "--outtype", "f32", "--outfile", out, *flags], check=True, capture_output=True)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("head", "source", "binaries", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--prompts", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=96)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    folder = Path(snapshot_download(SMALL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    target = convert(args.source, folder, args.work / "target.gguf")
    head = convert(args.source, args.head, args.work / "head.gguf", "--target-model-dir", folder)
    path = args.work / f"{args.prompts}x{args.tokens}.parquet"
    if not path.exists():
        sizes = {"limit": args.prompts, "max_new_tokens": args.tokens, "depth": max(SETTINGS)[0]}
        simlab.record(SMALL, args.head, PROMPTS, out=path, dtype="float32", **sizes)
    trace = simlab.load_trace(path)
    requests = list(trace.requests())

    for n_max, p_min in SETTINGS:
        flags = f"--spec-type draft-eagle3 -md {shlex.quote(str(head))} --spec-draft-n-max {n_max} --spec-draft-p-min {p_min}"
        flags += " -t 1 -fa off"  # flash attention would round the cache to float16
        flags += "".join(f" -{cache} f32" for cache in ("ctk", "ctv", "ctkd", "ctvd"))
        with server(args.binaries, target, flags) as running:
            replies = [running.complete(request["prompt"], args.tokens, False).fields for request in requests]
        measured = np.array(
            [[reply["timings"].get(key, 0) for key in ("draft_n", "draft_n_accepted")] for reply in replies]
        )
        same = sum(reply["tokens"] == request["output"] for reply, request in zip(replies, requests))
        print(f"n-max {n_max}, p-min {p_min}: {same} of {len(requests)} outputs as recorded")
        print(f"  server: drafted and accepted {measured.sum(0)}")
        for drafter in ("recorded:past_eos=1", None):  # the server's rule, and simlab's own
            result = simlab.replay(trace, f"llamacpp:max={n_max},p_min={p_min}", "a6000-qwen2.5-7b", drafter=drafter)
            counts = result.requests[["drafted", "accepted"]].to_numpy()
            errors = ", ".join(f"{error:+.1%}" for error in counts.sum(0) / measured.sum(0) - 1)
            differing = {r["id"]: gap.tolist() for r, gap in zip(requests, counts - measured) if gap.any()}
            print(f"  {drafter or 'recorded'}: {counts.sum(0)} ({errors}); differences by request: {differing}")


if __name__ == "__main__":
    main()
