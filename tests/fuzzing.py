"""Damages the inputs of every reader. A reader must give a result or a SimlabError, and must do so quickly.

test_fuzzing.py runs a few cases of each group, and benchmarks/fuzz.py as many as there is time for.
"""

import bz2
import copy
import gzip
import io
import json
import pickle
import re
import struct
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import openpyxl
import pyarrow as pa
from fake_llama_server import HELP
from fuzzing_servers import conversations
from pyarrow import parquet
from vllm_logs import PAGE

import simlab
from simlab.drafters.specs import drafter_grid
from simlab.engines.llamacpp.build import Build
from simlab.engines.llamacpp.gguf import Gguf
from simlab.engines.observed import observe
from simlab.engines.profiling.from_names import find_model
from simlab.hardware import catalogue
from simlab.policies.specs import parse_grid
from simlab.traces.tree_shape import parse_trees

DATA = Path(__file__).parent / "data"
STORED = DATA / "format-1"
TIMES = {"draft_ms": 1, "target_ms": 20}

FIGURES = [
    "0",
    "1",
    "-1",
    "2",
    "0.0",
    "0.5",
    "1,5",
    "1,000",
    "1e-320",
    "1e308",
    "1e999",
    "nan",
    "NaN",
    "Infinity",
    "1025",
]
FIGURES += ["65536", "999999999", str(2**31), str(10**17), str(2**63), "9" * 30, "9" * 400, "9" * 5000, "²", "٣", "1_0"]
MARKS = [
    "",
    " ",
    "\n",
    "\r",
    "\0",
    "\t",
    "null",
    "true",
    "[]",
    "{}",
    '"x"',
    '""',
    "..",
    "é",
    "\ufffd",
    "\\ud800",
    "\x1b[1m",
]
MARKS += [*",;|:=\"'%/+-.()[]{}\\#", "```"]
VALUES = [
    None,
    True,
    False,
    0,
    1,
    -1,
    2,
    0.5,
    1e-320,
    1e308,
    2**31,
    10**17,
    10**30,
    10**400,
    float("nan"),
    float("inf"),
]
VALUES += ["", "x", "1", "\0", [], [[]], [None], [0], ["x"], [{}], [[1, 2]], {}, {"x": 1}, {"0": {}}, 1025, 999_999_999]
WORDS = re.compile(rb'\d[\d.]*|"[^"\n]{0,40}"|\w+|\s+|.', re.DOTALL)


class Seed(NamedTuple):
    read: Callable
    name: str
    content: bytes


# ---- Damage


def _holders(value):
    if isinstance(value, dict | list) and value:
        yield value
        for item in value.values() if isinstance(value, dict) else value[:4]:
            yield from _holders(item)


def _change_value(value, chance):
    holders = list(_holders(value))
    holder, other = chance.choice(holders), chance.choice(holders)
    key = chance.choice(list(holder)) if isinstance(holder, dict) else chance.randrange(len(holder))
    if (draw := chance.random()) < 0.2:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(other if draw < 0.3 else chance.choice(VALUES))
    return value


def _change_json(content, chance):
    try:
        return json.dumps(_change_value(json.loads(content), chance)).encode()
    except json.JSONDecodeError:
        lines = content.split(b"\n")
        at = chance.randrange(len(lines) - 1)
        lines[at] = json.dumps(_change_value(json.loads(lines[at]), chance)).encode()
        return b"\n".join(lines)


def _change_table(content, chance):
    """The values or the header of a Parquet file, which stays sound as Parquet."""
    table, out = parquet.read_table(io.BytesIO(content)), io.BytesIO()
    metadata = table.schema.metadata or {}
    if b"simlab" in metadata and chance.random() < 0.4:
        table = table.replace_schema_metadata({b"simlab": _change_json(metadata[b"simlab"], chance)})
    else:
        at = chance.randrange(table.num_columns)
        values = _change_value(table.column(at).to_pylist(), chance)
        column = pa.array(values, table.schema[at].type if chance.random() < 0.9 else None)
        table = table.set_column(at, table.schema[at].name, column)
    parquet.write_table(table, out)
    return out.getvalue()


def _change_bytes(content, chance):
    at = chance.randrange(len(content))
    new = chance.choice(
        [b"", b"\0", b"\xff", b"\xff" * 4, b"\0" * 8, b"\xff" * 8, chance.randbytes(1), bytes([chance.randrange(13)])]
    )
    return content[:at] + new + content[at + max(len(new), 1) :]


def _change_text(content, chance, other):
    words, lines, draw = list(WORDS.finditer(content)), content.split(b"\n"), chance.random()
    if draw < 0.4:
        word = chance.choice([word for word in words if word[0][:1].isdigit()] or words)
        return content[: word.start()] + chance.choice(FIGURES).encode() + content[word.end() :]
    if draw < 0.75:
        word, new = (
            chance.choice(words),
            chance.choice([chance.choice(MARKS).encode(), chance.choice(WORDS.findall(other))]),
        )
        return content[: word.start()] + new + content[chance.choice(word.span()) :]
    at = chance.randrange(len(lines))
    cut = lines[at][: chance.randrange(len(lines[at]) + 1)]
    lines[at : at + 1] = chance.choice([[], [cut], [lines[at]] * 2, [chance.choice(other.split(b"\n")), lines[at]]])
    return b"\n".join(lines)


def damaged(seed, chance, other):
    """The seed's content with a few changes, some of them taken from the `other` seed."""
    content = seed.content
    for _ in range(chance.choice([1, 1, 2, 3, 5])):
        try:
            if content.startswith(b"PAR1") and chance.random() < 0.7:
                content = _change_table(content, chance)
            elif seed.name.endswith(".pickle") and chance.random() < 0.5:
                content = pickle.dumps(_change_value(pickle.loads(seed.content), chance))
            elif b"\0" in seed.content[:100]:
                content = _change_bytes(content, chance)
            elif content[:1] in b"{[" and chance.random() < 0.65:
                content = _change_json(content, chance)
            else:
                content = _change_text(content, chance, other.content)
        except (ValueError, TypeError, LookupError, OverflowError, OSError, pa.ArrowException):
            continue  # an earlier change has left nothing that this one can work on
    return content


def stretched(seed, chance, size):
    """The seed's content with a word, a few words, or some lines repeated until they take `size` bytes."""
    pattern = chance.choice([WORDS, re.compile(rb".*\n?")])
    edges = sorted({0, *(match.end() for match in pattern.finditer(seed.content))})
    at = chance.randrange(len(edges) - 1)
    start, end = edges[at], edges[min(at + chance.choice([1, 1, 2, 3, 8, 40]), len(edges) - 1)]
    part = seed.content[start:end] if chance.random() < 0.85 else chance.choice(MARKS[1:]).encode()
    times = range(size // len(part) + 1)
    if chance.random() < 0.4:  # so that names and figures differ
        parts = (re.sub(rb"\d+|(?<=[a-z])\b", b"%d" % (index + 1), part, count=1) for index in times)
    else:
        parts = (part for _ in times)
    return seed.content[:end] + b"".join(parts) + seed.content[end:]


# ---- Readers, each of which also uses what it has read


def read_log(path):
    return [(str(run), json.dumps(run.to_dict(), allow_nan=False)) for run in simlab.read_runs(path)]


def read_log_at_k(path):
    return [str(run) for run in simlab.read_runs(path, 3)]


def read_traffic(path):
    traffic = observe(path)
    assert min(traffic.lengths.prompts + traffic.lengths.outputs) >= 1 and (traffic.cache_tokens or 1) > 0
    return traffic.requests, traffic.in_flight


def read_imported(path, **options):
    return [simlab.trace_info(trace) for trace in simlab.import_logs(path, **options).values()]


def read_good_part(path):
    return read_imported(path, keep_good=True, method="dflash")


def read_chats(path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    if not (file := path.parent / "tokenizer.json").exists():
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
        tokenizer.save(str(file))
    return read_imported(path, tokenizer=file)


def read_trace(path):
    trace = simlab.load_trace(path)
    simlab.trace_info(trace), list(trace.requests()), simlab.merge_traces([trace])
    own = {"rounds": ["recorded", "static:k=2"], "tokens": []}.get(trace.header.kind, ["static:k=2"])
    policies = own + [f"tree:{shape.spec},nodes=3" for shape in trace.header.trees[:1]]
    return [simlab.replay(trace, policy, compiled=False, **TIMES).summary for policy in policies] or trace


def read_vocabulary(path):
    request = {"id": "1", "prompt": [1], "output": [1, 2], "draft": [1, 30]}
    return simlab.cut_vocabulary(simlab.Trace.from_requests({"kind": "autoregressive"}, [request]), path)


def read_gguf(path):
    model = Gguf.read(path)
    assert all(type(token) is int for token in (*model.eos, model.vocab_size or 0))
    return model.architecture, model.has_chat_template, model.has_mtp, model.head_method, find_model(path)


def read_help(path):
    class Printed(Build):
        def _ask(self, flag):
            return path.read_text(errors="replace")

    build = Printed(path)
    (
        build.lacks("--spec-type ngram-simple --spec-draft-n-max 2"),
        build.default("--spec-draft-n-max"),
        build.environment(),
    )
    return build.for_drafter(build.checked("-t 2 -ngld 3"))


def of_text(parse):
    return lambda path: parse(path.read_text(errors="replace"))


def read_profile(path):
    profile = simlab.load_profile(path)
    return (
        simlab.estimate(0.5, profile, max_k=3, batch_size=4, context=9000),
        profile.step_factor(4),
        profile.block_factor(4),
    )


def read_config(path):
    return simlab.roofline_profile(path, path, "h100-sxm")


def read_named(path):
    return simlab.estimate(target=path, drafter="mtp", device="h100-sxm", engine="vllm", acceptance=0.6, max_k=2)


def read_names(path):
    """A target's name, a device's and a drafter's. Another name would be looked for on the Hub."""
    target, device, drafter, *_ = [*path.read_text(errors="replace").split("\n"), "", ""]
    with mock.patch("huggingface_hub.hf_hub_download", side_effect=OSError):
        return simlab.estimate(target=target, device=device, drafter=drafter, max_k=2).attrs["verdict"]


def read_sheet(path):
    """The first sheet's XML, within a sound workbook."""
    with zipfile.ZipFile(io.BytesIO(workbook())) as sound, zipfile.ZipFile(path.with_suffix(".xlsx"), "w") as changed:
        for name in sound.namelist():
            changed.writestr(name, path.read_bytes() if name == SHEET else sound.read(name))
    return read_advice(path.with_suffix(".xlsx"))


def read_advice(path):
    return json.dumps(simlab.advise(path, max_k=4).to_dict()), read_log(path)


def read_head_config(path):
    return simlab.roofline_profile(DATA / "heads" / "target", path, "h100-sxm")


# ---- Seeds

TABLES = [
    "k,tok_s,acceptance_rate,concurrency,group\n0,40,,1,a\n2,64,0.7,1,a\n4,60,0.5,8,b\n",
    "Title\n\nK;ms/token;tokens per round;p-min;method\n0;25,0;1;;\n2;15,6;2,4;0,5;mtp\n4;16,7;3;0,75;MTP + ngram-mod\n",
    "| config | code tok/s | prose tok/s | acceptance | speedup |\n|--|--|--|--|--|\n| baseline | 40 | 41 | - | 1x |\n"
    "| EAGLE-3 k=2 | **64.0 ± 0.4** | 50-52 | 89% / 73% | 1.6x |\n| k=4 | 60 t/s | OOM | 500/1000 | 1.5x |\n",
    "| k | 0 | 2 | 4 |\n|-|-|-|-|\n| tok/s | 40 | 64 | 60 |\n| acceptance | | 0.7 | 0.5 |\n",
    "steps  topk  speculative num draft tokens  ms/step  accept len  per position\n0  1  1  25  1  -\n2  1  3  30  2.2  0.7/0.5\n"
    "3  4  16  40  3.1  -\n",
    "\\begin{tabular}{lcc}\n & \\multicolumn{2}{c}{Baseline} & \\multicolumn{2}{c}{k=2} \\\\\nqps & TPOT & throughput & TPOT & "
    "throughput \\\\ \\hline\n1 & 30 ms & 1,200.5 & 20 ms & 1.2k \\\\\n8 & 0.05 s & 900 & pending & 800 \\\\\n\\end{tabular}\n",
    '[{"rig": "a", "k": null, "time_s": 3.5}, {"rig": "a", "k": 2, "time_s": 2.5, "accepted": 7, "drafted": 10, "rounds": 5}]',
    "k,duration,method\n0,0:40,\n2,0:25.5,ＭＴＰ\n4,0:00:30,ＭＴＰ\n",
    "mode,drafter,engine,drafted,accepted,speedup\noff,,vllm,,,1\nn-max 3,small,vllm,300,150,1.4\n",
]  # fmt: skip
BENCH_SERVE = {
    "completed": 10, "duration": 20.5, "total_input_tokens": 1000, "total_output_tokens": 2510, "max_concurrency": 2,
    "mean_ttft_ms": 30.0, "mean_tpot_ms": 10.0, "mean_itl_ms": 25.0, "median_itl_ms": 24.0, "mean_e2e_latency_ms": 2530.0,
    "model_id": "org/big", "backend": "vllm",
}  # fmt: skip
BENCH_COUNTS = {
    "spec_decode_num_drafts": 1000, "spec_decode_draft_tokens": 3000, "spec_decode_accepted_tokens": 1500,
    "spec_decode_per_position_acceptance_rates": [0.7, 0.5, 0.3],
}  # fmt: skip
SGLANG_RESPONSE = {
    "id": "a", "completion_tokens": 26, "e2e_latency": 0.5, "spec_verify_ct": 10, "spec_num_correct_drafts": 15,
    "spec_num_proposed_drafts": 30, "spec_correct_drafts_histogram": [3, 2, 2, 3],
}  # fmt: skip
STEPS = {"per_step_drafted": [3, 3], "per_step_accepted": [2, 0], "per_step_verified": [3, 2], "num_spec_steps": 2}
VLLM_RESPONSE = {
    "id": "a", "model": "org/big", "group": "g", "usage": {"completion_tokens": 6}, "prompt_token_ids": [1, 2],
    "choices": [{"token_ids": [3, 4, 5, 6, 7, 8]}], "metrics": {"speculative_decoding": STEPS | {"num_spec_tokens": 3}},
}  # fmt: skip
VLLM_METRICS = {
    "model": "org/big", "usage": {"completion_tokens": 26}, "metrics": {
        "generation_time_ms": 250.0, "mean_itl_ms": 10.0, "speculative_decoding": {
            "acceptance_histogram": [3, 2, 2, 3], "num_spec_steps": 10, "num_accepted_draft_tokens": 15,
            "num_draft_tokens": 30, "num_spec_tokens": 3,
        },
    },
}  # fmt: skip
CALIBRATION = [
    {"model": "big", "speculator": "mtp", "category": "qa", "prompt_idx": 0, "round_idx": index, "accept": 1}
    | {"acc0": 1, "acc1": 0, "conf0": 0.9, "conf1": 0.2}
    for index in range(3)
]
ROUNDS = [
    {"id": name, "round": index, "draft": [1, 2], "target": [1, 3, 4], "confidence": [0.5, 0.25], "passes": 2}
    for index in range(2)
    for name in "ab"
]
ANSWER = {
    "question_id": 1,
    "category": "qa",
    "choices": [{"accept_lengths": [2, 3], "new_tokens": [5], "wall_time": [1]}],
}
LENGTHS = {"id": 1, "prompt_token_ids": [1], "generated_token_ids": [2, 3, 4], "acc_eagle": {"acc_len": [2, 1, 1]}}
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
CHATS = [
    {"id": "a", "tools": [{"name": "read"}], "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Show"}, {"type": "tool_result", "content": "x"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "Hm"},
        {"role": "tool", "tool_call_id": "c1", "content": "pass"}, {"role": "assistant", "content": "pass"},
    ]},
    {"system": "Be brief.", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
    {"request": {"messages": [{"role": "user", "content": "Hi"}]}, "response": {"choices": [{"message": {"content": "Hi"}}]}},
]  # fmt: skip
EXPERIMENT = """title = "A"
seed = 1
policies = ["static:k=1..4", "confidence"]
concurrency = [1, 8]
drafter = "lookup:ngram=2+recorded"
hardware = [{ draft_ms = 1.0, target_ms = 20.0, verify_ms = { 4 = 22.0 } }]
[[traces]]
path = "gpt2-distilgpt2"
label = "small"
batch_size = 2
"""
MIXTURE = {
    "model_type": "qwen3_next", "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 16,
    "num_key_value_heads": 2, "intermediate_size": 128, "vocab_size": 100, "num_experts": 8, "num_experts_per_tok": 2,
    "moe_intermediate_size": 32, "decoder_sparse_step": 1, "mlp_only_layers": [0], "full_attention_interval": 2,
    "linear_num_value_heads": 4, "linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4, "sliding_window": 32, "quantization_config": {"bits": 4, "group_size": 32},
}  # fmt: skip


IGNORED = {"quant_method": "fp8", "ignore": ["lm_head", "re:.*layers.[01].*mlp.gate$", "model.layers.1.linear_attn*"]}
FAMILIES = ("DeepSeek-V4-Flash", "GLM-5", "gemma-4-26B-A4B-it", "Nemotron-3-Nano-30B-A3B", "gpt-oss-20b")
SHEET = "xl/worksheets/sheet1.xml"


def as_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_parquet(rows):
    parquet.write_table(pa.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


@cache
def workbook():
    book, out = openpyxl.Workbook(), io.BytesIO()
    for row in (["Runs"], ["k", "tok/s", "acceptance", "method"], [0, 40], [2, 64.5, 0.7, "mtp"], [4, 60, 0.5, "mtp"]):
        book.active.append(row)
    book.active["C4"].number_format = "0%"
    book.save(out)
    return out.getvalue()


def gguf_header():
    def text(words):
        return struct.pack("<Q", len(words)) + words.encode()

    keys = {
        "general.architecture": struct.pack("<I", 8) + text("llama"),
        "llama.block_count": struct.pack("<II", 4, 3),
        "llama.embedding_length": struct.pack("<II", 4, 8),
        "llama.nextn_predict_layers": struct.pack("<II", 4, 1),
        "tokenizer.ggml.eos_token_id": struct.pack("<II", 4, 2),
        "tokenizer.ggml.tokens": struct.pack("<IIQ", 9, 8, 3) + text("a") * 3,
        "tokenizer.ggml.scores": struct.pack("<IIQ3f", 9, 6, 3, 0, 0, 0),
    }
    entries = b"".join(text(key) + value for key, value in keys.items())
    tensor = text("output.weight") + struct.pack("<I2QIQ", 2, 8, 3, 1, 0) + bytes(48)
    return b"GGUF" + struct.pack("<IQQ", 3, 1, len(keys)) + entries + tensor


def written(read, name, *contents):
    return [Seed(read, name, one if isinstance(one, bytes) else one.encode()) for one in contents]


def stored(read, *patterns):
    paths = [path for pattern in patterns for path in sorted(DATA.glob(pattern))]
    return [Seed(read, path.name, path.read_bytes()) for path in paths if path.stat().st_size < 20_000]


@cache
def groups():
    """Each group's seeds, or a function that makes them, where that takes a while."""
    logs = ("logs/*.log", "logs/*.prom", "logs/*.txt", "llamacpp/*.log", "llamacpp/*.prom")
    table = "id,round,drafted,accepted,confidence\na,0,2,1,0.5 0.4\na,1,2,2,0.1 0.9\n"
    results = (BENCH_SERVE, BENCH_SERVE | BENCH_COUNTS, BENCH_SERVE | {"accept_length": 2.5}, SGLANG_RESPONSE)
    trace = (STORED / "autoregressive.jsonl").read_bytes()
    manifest = json.loads((DATA / "report-0.1.0" / "manifest.json").read_text()) | {"inputs": {}}
    return {
        "logs": stored(read_log, *logs) + stored(read_log_at_k, *logs)[::3],
        "others": stored(read_log, "others/*") + stored(read_log_at_k, "others/*")
        + written(read_log, "pages.txt", PAGE + re.sub("(?<=} )([0-9]+)", r"\g<1>0", PAGE))
        + written(read_log, "responses.jsonl", as_lines(VLLM_METRICS, VLLM_METRICS)),
        "tables": written(read_log, "table.txt", *TABLES) + written(read_log_at_k, "table.txt", TABLES[-1]),
        "advice": written(read_advice, "table.txt", *TABLES[:5], TABLES[-2]) + stored(read_advice, "others/*.log", "others/*.jsonl"),
        "workbooks": written(read_log, "runs.xlsx", workbook()) + written(read_sheet, "sheet.xml", zipfile.ZipFile(io.BytesIO(workbook())).read(SHEET)),
        "servers": lambda: [Seed(read, "replies.json", replies) for read, replies in conversations()],
        "names": written(read_names, "names", "Qwen/Qwen3-8B-FP8\nRTX 4090\nQwen3-0.6B-Q4_K_M.gguf", "gpt-oss-20b\nh100-sxm\neagle3")
        + written(read_named, "config.json", json.dumps(catalogue.model_config("Qwen3.5-9B"))),
        "results": written(read_log, "result.json", *map(as_lines, results))
        + stored(read_log_at_k, "logs/*.json", "logs/*.jsonl", "llamacpp/*.jsonl")
        + stored(simlab.profile_from_bench, "llamacpp/bench-135M.json", "inputs/*bench*"),
        "importers": [
            seed
            for read in (read_imported, read_good_part)
            for seed in written(read, "log.txt", table, "req;draft;target\na;[1, 2];1 3 4\nb;5;5 6\n")
            + written(read, "log.jsonl", as_lines(*ROUNDS), as_lines(*CALIBRATION), as_lines(ANSWER), as_lines(LENGTHS))
            + written(read, "log.jsonl", as_lines(VLLM_RESPONSE, VLLM_RESPONSE), repr(VLLM_RESPONSE))
            + written(read, "log.parquet", as_parquet(ROUNDS), as_parquet(CALIBRATION))
            + stored(read, "failfast/pickles/*/*/2/ar_None_sf_4/*")
        ],
        "chats": written(read_chats, "chats.jsonl", as_lines(*CHATS), json.dumps(CHATS[0]), as_lines(*CHATS[0]["messages"]))
        + written(simlab.read_prompts, "prompts.jsonl", as_lines(CHATS[2]["request"], {"instruction": "Add", "input": "1 2", "id": 3}))
        + written(simlab.read_prompts, "prompts.csv", 'id,prompt,turns\na,"One, two","[""x""]"\n')
        + written(simlab.read_prompts, "prompts.parquet", as_parquet([{"prompt": "One", "id": 1}, {"prompt": "Two", "id": 2}])),
        "packed": written(read_imported, "t.jsonl.gz", gzip.compress(trace, mtime=0))
        + written(read_log, "table.csv.bz2", bz2.compress(TABLES[0].encode()))
        + written(read_imported, "log.csv.zst", pa.compress(table.encode(), "zstd", asbytes=True))
        + written(simlab.read_prompts, "p.txt.lz4", pa.compress(b"One\nTwo\n", "lz4", asbytes=True))
        + written(read_imported, "log.csv", table.encode("utf-16")),
        "traces": stored(read_trace, "format-1/*.jsonl", "format-1/*.parquet"),
        "vocabularies": written(read_vocabulary, "ids.txt", "token_id\n1\n2\n30\n", "[1, 2, 30]"),
        "gguf": written(read_gguf, "model.gguf", gguf_header()),
        "help": written(read_help, "llama-server", HELP + "version: 9222 (abc)\n"),
        "arrivals": written(simlab.read_arrivals, "times.txt", "Times\n0\n0.5\n2\n", "id;arrival_ms\na;0\nb;1,5\n")
        + written(simlab.read_arrivals, "times.txt", "2026-05-01 12:00:00.25\n2026-05-01T12:00:01+02:00\n")
        + written(simlab.read_arrivals, "times.jsonl", as_lines({"timestamp": 1}, {"timestamp": 2.5}))
        + written(simlab.read_arrivals, "times.parquet", as_parquet([{"arrival_s": 1.0}, {"arrival_s": 2.5}])),
        "traffic": stored(read_traffic, "servers/vllm-traffic.prom"),
        "specs": written(of_text(parse_grid), "spec", "confidence:threshold=0.1..0.9..0.4,max=10/20", "tree:topk=2/4,steps=5,nodes=7")
        + written(of_text(parse_grid), "spec", "failfast:threshold=0.4,step=10,reuse=1", *map(str, parse_grid(["disco", "bandit", "vllm-schedule", "sglang-adaptive", "vllm-adaptive"])))
        + written(of_text(drafter_grid), "spec", "lookup:ngram=1..3,min_ngram=1,match=latest,pad=1", "ngram-mod:match=24,min=4,max=64+recorded")
        + written(of_text(drafter_grid), "spec", "suffix:corpus=1000", "ngram-simple:n=2/3,m=48+ngram-map-k:n=12")
        + written(of_text(parse_trees), "spec", "topk=4,steps=5"),
        "profiles": stored(read_profile, "format-1/*.toml"),
        "experiments": written(simlab.load_experiment, "experiment.toml", EXPERIMENT)
        + written(simlab.load_experiment, "manifest.json", json.dumps(manifest)),
        "configs": stored(read_config, "heads/target/config.json")
        + written(read_config, "config.json", json.dumps(MIXTURE), json.dumps(MIXTURE | {"quantization_config": IGNORED}))
        + written(read_config, "config.json", *(json.dumps(catalogue.model_config(name)) for name in FAMILIES))
        + stored(read_head_config, "heads/[de]*/config.json"),
    }  # fmt: skip


def seeds_of(group):
    seeds = groups()[group]
    return seeds() if callable(seeds) else seeds
