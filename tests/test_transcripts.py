"""Saved chats as traces, against transformers' own rendering of the same chats."""

import gzip
import json
import random
import shutil
import subprocess
import sys

import pytest
from conftest import A6000, as_saved

import simlab
from simlab.core.chat_format import ChatFormat
from simlab.traces.trace import chat_keys

tokenizers = pytest.importorskip("tokenizers")

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}" + CHATML.replace(
    "{{ m.content }}",
    "{% generation %}{{ m.content or '' }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{% endgeneration %}",
)
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"path": "é.py"}'}}
AGENT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Show é.py"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "def add(a, b):\n    return a + b"},
    {"role": "assistant", "content": "def add(a, b):\n    return a + b"},
]
TALK = [("user", "Hi"), ("assistant", "Hello there"), ("user", "Again"), ("assistant", "Hello there")]
MESSAGES = [{"role": role, "content": text} for role, text in TALK]


@pytest.fixture
def model(tmp_path):
    """Writes the files of a tokenizer whose tokens are bytes."""

    def model(template=CHATML):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
        (folder := tmp_path / "model").mkdir(exist_ok=True)
        tokenizer.save(str(folder / "tokenizer.json"))
        config = {"eos_token": {"content": "<|endoftext|>", "__type": "AddedToken"}, "chat_template": template}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return folder

    return model


def turns(path, folder, **options):
    (trace,) = simlab.import_logs(path, tokenizer=folder, **options).values()
    decode = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode
    return [(decode(r["prompt"], False), decode(r["output"], False)) for r in trace.requests()]


def test_the_turns_of_a_chat_count_as_one_prompt(model, write):
    chats = [{"messages": [{"role": "system", "content": name}, *MESSAGES]} for name in "abc"]
    (trace,) = simlab.import_logs(write("chats.jsonl", chats), tokenizer=model()).values()
    keys = chat_keys(trace).reshape(3, 2)
    assert (keys[:, 0] == keys[:, 1]).all() and len(set(keys[:, 0])) == 3


def test_an_agents_turns_are_what_transformers_renders(model, write):
    transformers = pytest.importorskip("transformers")
    folder = model(WITH_TOOLS)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [message | {} for message in AGENT]
    chat[1]["content"], chat[2]["tool_calls"] = (
        "Show é.py",
        [{"function": {"name": "read", "arguments": {"path": "é.py"}}}],
    )
    found = turns(write("agent.jsonl", [{"messages": AGENT, "tools": TOOLS}]), folder)
    for (prompt, output), end in zip(found, (3, 5), strict=True):
        assert prompt == theirs.apply_chat_template(chat[: end - 1], TOOLS, add_generation_prompt=True, tokenize=False)
        assert prompt + output + "\n" == theirs.apply_chat_template(chat[:end], TOOLS, tokenize=False)


def test_a_template_without_tools_still_gets_the_calls(model, write):
    with pytest.warns(simlab.SimlabWarning, match="no form for tools"):
        call, answer = turns(write("agent.json", json.dumps({"messages": AGENT, "tools": TOOLS}, indent=1)), model())
    assert call[1] == '<tool_call>\n{"name": "read", "arguments": {"path": "é.py"}}\n</tool_call><|im_end|>'
    assert "<tools>" in call[0] and "<tool_response>\ndef add" in answer[0]


def test_other_ways_to_save_a_tool_call_give_the_same_turns(model, write):
    folder, call, result = model(WITH_TOOLS), {"name": "read", "arguments": {"path": "é.py"}}, AGENT[3]["content"]
    sharegpt = [("human", "Show é.py"), ("function_call", json.dumps(call)), ("observation", result), ("gpt", result)]
    blocks = [
        AGENT[1],
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c1", "name": "read", "input": call["arguments"]}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": result}]},
        AGENT[4],
    ]
    expected = turns(write("a.jsonl", [{"messages": AGENT}]), folder)
    for record in ({"conversations": [{"from": a, "value": b} for a, b in sharegpt]}, {"messages": blocks}):
        assert turns(write("b.jsonl", [record | {"system": "Be brief."}]), folder) == expected


def test_each_layout_of_a_file_gives_the_same_turns(model, write, tmp_path):
    folder, line = model(), json.dumps({"messages": MESSAGES})
    expected = turns(write("chat.jsonl", line), folder)
    assert [output for _, output in expected] == ["Hello there<|im_end|>"] * 2
    assert expected[1][0].startswith("".join(expected[0])) and expected[1][0].endswith("assistant\n")
    calls = [
        {"request": {"messages": MESSAGES[:i]}, "response": {"choices": [{"message": MESSAGES[i]}]}} for i in (1, 3)
    ]
    sharegpt = [{"conversations": [{"From": {"user": "Human"}.get(a, "GPT"), "Value": b} for a, b in TALK]}]
    for content in (*as_saved(line), MESSAGES, [MESSAGES], calls, json.dumps(MESSAGES, indent=1), json.dumps(sharegpt)):
        assert turns(write("other.json", content), folder) == expected
    assert turns(write("chat.jsonl.gz", gzip.compress(line.encode())), folder) == expected
    pandas = pytest.importorskip("pandas")
    pandas.DataFrame([{"messages": MESSAGES}]).to_parquet(tmp_path / "chat.parquet")
    assert turns(tmp_path / "chat.parquet", folder) == expected
    (tmp_path / "chats").mkdir()
    for name in "ab":
        shutil.copy(tmp_path / "chat.jsonl", tmp_path / "chats" / f"{name}.jsonl")
    assert turns(tmp_path / "chats", folder) == expected * 2


def test_templates_that_open_a_thought_or_are_missing(model, write):
    chat = write("chat.jsonl", [{"messages": MESSAGES}])
    prompt, output = turns(chat, model(CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")))[1]
    assert prompt.endswith("<think>") and output == "Hello there<|im_end|>"
    with pytest.warns(simlab.SimlabWarning, match="no chat template"):
        assert turns(chat, model(None))[0] == ("user:\nHi\n\nassistant:\n", "Hello there<|endoftext|>")
    assert turns(chat, model(None), chat_template=write("own.jinja", CHATML)) == turns(chat, model())


def test_mistakes_are_named(run, model, write):
    folder, good = model(), {"messages": MESSAGES}

    def error(content, *options):
        return run.error("import", write("chat.jsonl", content), "--out", "t.parquet", *options)

    assert "--tokenizer" in error([good])
    assert "holds no chats" in error([{"prompt": "Hi"}], "--tokenizer", folder)
    assert "line 2, message 1 has no role" in error([good, {"messages": [{"role": "cat"}]}], "--tokenizer", folder)
    assert len(turns("chat.jsonl", folder, keep_good=True)) == 2
    assert "no answers" in error([{"messages": MESSAGES[:1]}], "--tokenizer", folder)
    assert "no tokenizer.json" in error([good], "--tokenizer", folder.parent)
    for template, cause in [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{% for %}", "not valid"),
    ]:
        assert cause in error([good], "--tokenizer", model(template))


def test_chats_are_imported_without_torch_and_replayed(run, model, write):
    script = "import sys; from simlab.cli import cli; cli(standalone_mode=False); print('torch' in sys.modules)"
    arguments = ["import", write("agent.jsonl", [{"messages": AGENT}]), "--tokenizer", model(), "--out", "t.parquet"]
    assert subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split()[-1] == "False"
    options = ("--drafter", "ngram-simple:n=3,m=8", "--policy", "static:k=8")
    assert run.json("replay", "t.parquet", *options, "--hardware", A6000)["per_request"][1]["accepted"] > 15
    assert "return a" in run("show", "t.parquet", *options, "--request", "agent-1/2").stdout


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_reasoning_is_output_though_the_template_drops_it(opening, model, write):
    chat = write("chat.jsonl", [{"messages": [MESSAGES[0], MESSAGES[1] | {"reasoning_content": "Hello"}]}])
    [(prompt, output)] = turns(chat, model(CHATML.replace("assistant\n{% endif", f"assistant\n{opening}{{% endif")))
    assert (prompt + output).endswith("assistant\n<think>\nHello\n</think>\n\nHello there<|im_end|>")
    own = CHATML.replace("{{ m.content }}", "{% if m.thinking %}[{{ m.thinking }}]{% endif %}{{ m.content }}")
    assert turns(chat, model(own))[0][1] == "[Hello]Hello there<|im_end|>"


@pytest.mark.parametrize("template", [CHATML, CHATML.replace("m.content", "m.content[:3 + 9 * loop.last]"), None])
def test_prompts_that_share_their_start_get_the_ids_of_their_whole_text(template, model):
    rng, folder, chat = random.Random(0), model(template), []
    chained = ChatFormat(folder)
    for _ in range(20):
        for role in ("user", "assistant"):
            words = rng.choices(["a", " ", "\n", "é", "<|im_start|>", "<|im_"], k=6)
            chat = [*chat[-rng.choice([3, 99, 99]) :], {"role": role, "content": "".join(words)}]
        assert chained.turn(chat, None, "") == ChatFormat(folder).turn(chat, None, "")


def test_the_text_that_is_tokenised_grows_with_a_chats_length(model, write, monkeypatch):
    sizes, encode = [], ChatFormat.encode
    monkeypatch.setattr(ChatFormat, "encode", lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts))
    last_prompt = turns(write("chat.jsonl", [{"messages": MESSAGES * 25}]), model())[-1][0]
    assert sum(sizes) < 3 * len(last_prompt)


@pytest.mark.parametrize(
    ("chat", "words"),
    [(MESSAGES * 500, "1,000 answers, over the limit of 500"), ([{"role": "user", "content": "a" * 2**20}, *MESSAGES * 70], "characters")],
)  # fmt: skip
def test_a_chat_that_is_too_long_is_refused_before_it_is_rendered(chat, words, run, model, write, monkeypatch):
    monkeypatch.delattr(ChatFormat, "turn")
    assert words in run.error("import", write("c.jsonl", [{"messages": chat}]), "--tokenizer", model(), "--out", "t")
