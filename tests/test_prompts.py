import json

import pandas as pd
import pytest
from conftest import DATA, as_saved

from simlab import SimlabError, SimlabWarning, read_prompts

INPUTS = DATA / "inputs"
TEXTS = ["Add 2, and 3; or not", 'Say "hi"\ntwice']


def contents(path, **options):
    return [prompt.content for prompt in read_prompts(path, **options)]


@pytest.mark.parametrize("key", ["prompt", "Question", "PROBLEM"])
def test_formats_and_shapes(write, tmp_path, key):
    rows = [{"n": index, key: text} for index, text in enumerate(TEXTS)]
    frame = pd.DataFrame(rows)
    frame.to_parquet(tmp_path / "p.parquet")
    texts = {
        "p.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "p.json": json.dumps(rows, indent=1),
        "wrapped.json": json.dumps({"data": rows}),
        "strings.json": json.dumps(TEXTS),
        "p.csv": frame.to_csv(index=False),
        "titled.csv": "My prompts\n\n" + frame.to_csv(index=False, sep=";") + ";\n",
        "p.tsv": frame.to_csv(index=False, sep="\t"),
    }
    assert contents(tmp_path / "p.parquet") == TEXTS
    for name, text in texts.items():
        for content in (text, *as_saved(text)):
            assert contents(write(name, content)) == TEXTS, name


def test_turns_messages_text_and_ids(write):
    first = read_prompts(DATA / "live" / "prompts.jsonl", limit=2)
    assert [(prompt.id, prompt.group) for prompt in first] == [("1", "math"), ("2", "code")]
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert contents(write("m.jsonl", [{"messages": chat}, {"prompt": [5, 6]}])) == [chat[:1], [5, 6]]
    assert contents(write("p.txt", "one\n\ntwo, three\n")) == ["one", "two, three"]
    assert [prompt.id for prompt in read_prompts([{"id": 1, "prompt": "a"}] * 2)] == ["1", "1#2"]


def test_field_and_template(write):
    path = write("p.jsonl", [{"body": "1+1", "Topic": "sums"}])
    assert contents(path, field="body", template=r"{topic}: {prompt} in \boxed{}") == [r"sums: 1+1 in \boxed{}"]
    with pytest.raises(SimlabError, match="line 1.*--field"):
        read_prompts(path)
    with pytest.raises(SimlabError, match="Did you mean 'body'"):
        read_prompts(path, template="{bdy}")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "id,prompt\n1,a,b\n", "line 2: 3 cells"),
        ("p.csv", 'prompt\n"open\n', "quotation"),
        ("p.csv", "a,b\n1,2\n", "no header row"),
        ("p.jsonl", '{"prompt": ""}', "not empty"),
        ("p.jsonl", "Title\n{}", "line 1: not valid JSON"),
        ("p.txt", "\n", "empty"),
    ],
)
def test_bad_prompts(write, name, text, message):
    with pytest.raises(SimlabError, match=message):
        read_prompts(write(name, text))


def test_an_instruction_comes_with_its_input():
    path = INPUTS / "instruction-and-input.jsonl"
    assert contents(path) == ["Translate to French.\n\nGood morning", "Summarise.\n\nLong text"]
    assert contents(path, field="instruction")[1] == "Summarise."
    assert contents(path, template="Do: {prompt}")[1] == "Do: Summarise.\n\nLong text"
    assert contents(path, template="{input}: {prompt}")[1] == "Long text: Summarise."


@pytest.mark.parametrize(
    ("record", "content"),
    [
        ({"instruction": "Who?", "context": "Ann did."}, "Who?\n\nAnn did."),
        ({"Instruction": "Spell a", "Input": "a"}, "Spell a\n\na"),
        ({"instruction": "Sing.", "input": ""}, "Sing."),
        ({"question": "Who?", "context": "Ann did."}, "Ann did.\n\nWho?"),
        ({"question": "Who?", "passage": "Ann did.", "system_prompt": "Be brief."}, "Be brief.\n\nAnn did.\n\nWho?"),
        ({"prompt": "Ann did. Who?", "context": "Ann did."}, "Ann did. Who?"),
        ({"messages": [{"role": "user", "content": "a"}], "system": "s"}, [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]),
    ],
)  # fmt: skip
def test_a_prompt_holds_all_its_parts(record, content, write):
    assert contents(write("p.jsonl", [record])) == [content]


@pytest.mark.parametrize("name", ["choices", "context"])
def test_a_part_that_is_not_text_is_named(name):
    with pytest.warns(SimlabWarning, match=f"'{name}' is not part"):
        assert contents([{"question": "Which?", name: ["a", "b"]}]) == ["Which?"]


def test_a_text_file_is_read_as_what_it_holds(write, tmp_path):
    rows = [{"id": 1, "prompt": "Hello"}, {"id": 2, "prompt": "Two"}]
    pd.DataFrame(rows).to_parquet(tmp_path / "p.pq")
    texts = [json.dumps(rows), json.dumps(rows, indent=1), json.dumps({"data": rows}, indent=1), '["Hello", "Two"]']
    texts += ['["Hello",\n"Two"]', '{ "prompt": "Hello" }\n{ "prompt": "Two" }', "id,prompt\n1,Hello\n2,Two"]
    for path in (INPUTS / "json-array.txt", tmp_path / "p.pq", *(write(f"{i}.txt", t) for i, t in enumerate(texts))):
        assert contents(path) == ["Hello", "Two"], path
    with pytest.raises(SimlabError, match="cut short"):
        contents(write("cut.txt", '[{"prompt": "Hello"},\n{"prompt": "Tw'))
    with pytest.warns(SimlabWarning, match="line 2 looks like JSON"):
        contents(write("titled.txt", 'My prompts\n{"prompt": "Hello"}'))


@pytest.mark.parametrize("text", ['["a", "b"] sort this list, or ["c"]', '["a", "b"]', "[INST] Hi [/INST]", "[1, 2]"])
def test_a_prompt_in_brackets_is_text(text, write):
    assert contents(INPUTS / "bracketed-prompt.jsonl") == ['["a", "b"] sort this list, or ["c"]']
    table = pd.DataFrame({"prompt": [text, "Two"]}).to_csv(index=False)
    for source in (
        [text, "Two"],
        write("p.jsonl", [{"prompt": text}, {"prompt": "Two"}]),
        write("p.csv", table),
        write("p.txt", f"{text}\nTwo"),
    ):
        assert contents(source) == [text, "Two"]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_tables_cell_may_hold_a_list(spell, write):
    chat = [{"role": "user", "content": "a"}]
    for name, value, content in (
        ("turns", ["a", "b"], "a"),
        ("messages", chat, chat),
        ("prompt", chat, chat),
        ("prompt_token_ids", [4, 5], [4, 5]),
    ):
        assert contents(write("p.csv", pd.DataFrame({name: [spell(value)]}).to_csv(index=False))) == [content]
