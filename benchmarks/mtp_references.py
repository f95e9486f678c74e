"""What other people's code drafts on the tests' tiny MTP checkpoints. This writes tests/data/mtp/.

    python benchmarks/mtp_references.py LLAMACPP_SOURCE LLAMACPP_BINARIES WORK_DIR

transformers drafts for DeepSeek, GLM and Gemma 4, and a llama-server on loopback for Qwen. Every draft is made afresh
from its whole prefix, so nothing here shares simlab's caches, masks or loaders.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import torch
from common import ROOT, server
from transformers import AutoModelForCausalLM, logging
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

sys.path.insert(0, str(ROOT / "tests"))
from mtp_checkpoints import DEPTH, FAMILIES, LAYERS, NEW_TOKENS, PROMPTS, WORDS, write_pair

# llama.cpp's converter knows only published tokenizers. The server is sent ids, so any vocabulary of this size will do.
_CONVERT = f"""
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.qwen import Qwen2MoeModel
def set_vocab(self):
    self.gguf_writer.add_tokenizer_model("gpt2")
    self.gguf_writer.add_tokenizer_pre("qwen2")
    self.gguf_writer.add_token_list({WORDS})
    self.gguf_writer.add_token_merges(["w1 w2"])
    self.gguf_writer.add_eos_token_id(1)
    self.gguf_writer.add_bos_token_id(2)
Qwen2MoeModel.set_vocab = set_vocab
runpy.run_path(sys.argv.pop(1) + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def chain(step, token: int, state: torch.Tensor) -> dict:
    draft, confidence = [], []
    for _ in range(DEPTH):
        logits, state = step(torch.tensor([[token]]), state)
        share, token = (value.item() for value in logits[0, -1].softmax(-1).max(-1))
        draft.append(token)
        confidence.append(round(share, 4))
    return {"draft": draft, "confidence": confidence}


def nextn_drafts(target):
    """transformers drafts one token for each layer, so its layer is called in a loop, as engines call it."""
    target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{LAYERS}.*"]  # how it finds the layer's weights
    target.config.num_mtp_layers, target.config.mtp_mlp_layer_types = 1, ["sparse"]
    head = MtpModel.from_pretrained(target, device_map={"": "cpu"})

    def draft(tokens: list[int]) -> dict:
        cache, ids = MtpCache(config=head.config), torch.tensor([tokens])
        states = target(ids[:, :-1], output_hidden_states=True).hidden_states[-1]

        def step(ids, states):
            positions = cache.get_seq_length() + 1 + torch.arange(ids.shape[1])[None]
            states = head.forward_layer(0, states, positions, cache, input_ids=ids)
            return head.shared_head(states), states

        if len(tokens) > 2:
            step(ids[:, 1:-1], states[:, :-1])
        return chain(step, tokens[-1], states[:, -1:])

    return draft


def assistant_drafts(target, folder: Path):
    """transformers' passes, on what vLLM gives them: the last processed token's position, and the keys that it saw."""
    assistant = AutoModelForCausalLM.from_pretrained(folder)

    def draft(tokens: list[int]) -> dict:
        seen = target(torch.tensor([tokens[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
        window = target.config.get_text_config().sliding_window
        shared = {kind: seen.shared_kv_states[kind] for kind in ("full_attention", "sliding_attention")}
        shared["sliding_attention"] = tuple(part[:, :, -window:] for part in shared["sliding_attention"])

        def step(ids, state):
            joined = torch.cat([target.get_input_embeddings()(ids), state], -1)
            result = assistant(
                inputs_embeds=joined, position_ids=torch.tensor([[len(tokens) - 2]]), shared_kv_states=shared
            )
            logits = result.logits
            if assistant.config.use_ordered_embeddings:  # tokens that it did not score have the lowest logit, less 1
                logits = logits.masked_fill(logits == logits.min(), -torch.inf)
            return logits, result.last_hidden_state

        return chain(step, tokens[-1], seen.hidden_states[-1][:, -1:])

    return draft


def llamacpp_drafts(args: argparse.Namespace, folder: Path):
    """The server's first draft after a prefix, from its log. Its confidences are shares among the best ten tokens."""
    model = folder.with_suffix(".gguf")
    convert = [sys.executable, "-c", _CONVERT, args.source, folder, "--outtype", "f32", "--outfile", model]
    subprocess.run(convert, check=True, capture_output=True)
    flags = f"--spec-type draft-mtp --spec-draft-n-max {DEPTH} --spec-draft-p-min 0 -v -t 1 -fa off"
    flags += " -ctk f32 -ctv f32 -ctkd f32 -ctvd f32"

    def draft(tokens: list[int]) -> dict:
        # A server keeps the last request's final state for the next one's first row, so each draft has its own server.
        with server(args.binaries, model, flags) as running:
            assert running.complete(tokens[:-1], DEPTH + 2, False).tokens[0] == tokens[-1]
            log = running.client.log()
        found = re.findall(r"draft candidate +0, pos +\d+: +(\d+) \( *([\d.]+)\)", log)[:DEPTH]
        return {"draft": [int(token) for token, _ in found], "top10_confidence": [float(share) for _, share in found]}

    return draft


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "binaries", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--family", choices=FAMILIES, action="append")
    args = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for family in args.family or FAMILIES:
        folder, drafter = write_pair(args.work, family)
        target, requests = AutoModelForCausalLM.from_pretrained(folder), []
        if family.startswith("qwen"):
            draft = llamacpp_drafts(args, folder)
        else:
            draft = nextn_drafts(target) if drafter == "mtp" else assistant_drafts(target, drafter)
        for text in PROMPTS:
            prompt, output = [WORDS.index(word) for word in text.split()], []
            while len(output) < NEW_TOKENS and output[-1:] != [1]:
                output.append(int(target(torch.tensor([prompt + output])).logits[0, -1].argmax()))
            proposals = [draft(prompt + output[:start]) for start in range(1, len(output))]
            requests.append({"prompt": prompt, "output": output, "proposals": proposals})
        right = [p["draft"][0] == token for r in requests for p, token in zip(r["proposals"], r["output"][1:])]
        distinct = len({token for request in requests for token in request["output"]})
        print(f"{family}: {sum(right)} of {len(right)} first drafts are right; {distinct} distinct tokens")
        lines = "".join(json.dumps(request, separators=(",", ":")) + "\n" for request in requests)
        (ROOT / "tests" / "data" / "mtp" / f"{family}.jsonl").write_text(lines)


if __name__ == "__main__":
    main()
