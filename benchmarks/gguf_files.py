"""Write SmolLM2 models as Q8_0 GGUF files, for the benchmarks and tests that run llama.cpp.

python benchmarks/gguf_files.py DIR 135M 1.7B
"""

import json
import sys
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download
from safetensors import safe_open


def write_gguf(name: str, path: Path, kind: str = "Q8_0", unpacked: bool = False, layers: int | None = None) -> Path:
    """With `unpacked`, the rounded weights are stored as float32, in which a batch changes no near-tie.

    With `layers`, only so many of the first are kept, which gives a quick model that writes nonsense.
    """
    files = ("config.json", "tokenizer.json", "tokenizer_config.json")
    config, tokenizer, chat = (json.loads(Path(hf_hub_download(name, file)).read_bytes()) for file in files)
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    layers = layers or config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if unpacked else f"MOSTLY_{kind}"])
    vocab, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(vocab))]
    )
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])
    names, packing = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), gguf.GGMLQuantizationType[kind]
    with safe_open(hf_hub_download(name, "model.safetensors"), "pt") as file:
        for key in file.keys():  # noqa: SIM118
            if key.startswith("model.layers.") and int(key.split(".")[2]) >= layers:
                continue
            values = file.get_tensor(key).float().numpy()
            if count := {"q_proj": heads, "k_proj": kv_heads}.get(key.split(".")[-2]):  # llama.cpp rotates neighbours
                values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            data, stored = (gguf.quantize(values, packing), packing) if values.ndim == 2 else (values, None)
            if stored and unpacked:
                data, stored = gguf.dequantize(data, packing), None
            writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def smollm2(size: str, folder: Path) -> Path:
    """The file of one size, such as 135M, which is written unless it is there."""
    path = folder / f"SmolLM2-{size}-Instruct-Q8_0.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_gguf(f"HuggingFaceTB/SmolLM2-{size}-Instruct", path.with_suffix(".partial")).rename(path)
    return path


if __name__ == "__main__":
    for size in sys.argv[2:]:
        print(smollm2(size, Path(sys.argv[1])))
