"""Tiny heads with seeded weights, which fit the target in data/heads."""

import json
import zlib

import numpy as np
import torch
from conftest import DATA
from safetensors.torch import load_file, save_file

HEADS = DATA / "heads"
TARGET = HEADS / "target"


def _records(name):
    return [json.loads(line) for line in (HEADS / name).read_text().splitlines()]


PROMPT_IDS = [record["prompt_token_ids"] for record in _records("prompts.jsonl")]
EXPECTED = _records("expected.jsonl")  # each prompt's output, and what the heads' authors' code drafts along it
VARIANTS = {record["name"]: record for record in _records("variants.jsonl")}


def stored(name):
    """The config and the weights of a head in data/heads."""
    return json.loads((HEADS / name / "config.json").read_text()), load_file(HEADS / name / "model.safetensors")


def seeded_weights(shapes, vocab_size=96):
    """Each tensor follows from its name and shape, so a fixture need keep only those."""
    weights = {}
    for name, shape in shapes.items():
        random = np.random.default_rng(zlib.crc32(name.encode()))
        if name == "d2t":
            values = np.sort(random.permutation(vocab_size)[: shape[0]]) - np.arange(shape[0])
        elif len(shape) == 1:
            values = ("norm" in name) + 0.3 * random.standard_normal(shape, np.float32)
        else:
            values = 1.5 * shape[-1] ** -0.5 * random.standard_normal(shape, np.float32)
        weights[name] = torch.from_numpy(values)
    return weights


def save_head(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder
