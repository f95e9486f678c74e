"""A chat template's own arguments, in recordings and live runs."""

import shutil

import pytest

import simlab


@pytest.fixture
def thinker(models, tmp_path):
    folder = shutil.copytree(models.path(), tmp_path / "thinker")
    switch = "{% if enable_thinking is defined and enable_thinking is false %} w18{% endif %}"
    (folder / "chat_template.jinja").write_text("w17 {{ messages[0].content }}" + switch)
    return folder


def test_chat_template_arguments_reach_the_template_and_the_header(thinker, write):
    off, short = {"chat_template_kwargs": {"enable_thinking": False}}, {"max_new_tokens": 4}
    usual, trace = (simlab.record(thinker, None, ["w1"], **short, **options) for options in ({}, off))
    assert [next(found.requests())["prompt"] for found in (usual, trace)] == [[21, 5], [21, 5, 22]]
    assert (
        simlab.generate(thinker, None, ["w1"], "static:k=0", **short, **off)[0].tokens
        == next(trace.requests())["output"]
    )
    texts = write("c.jsonl", [{"prompt": "w1", "completion": "w2 w3"}])
    for again in (
        simlab.record(None, thinker, completions=trace),
        simlab.record(None, thinker, completions=texts, **off),
    ):
        assert again.header.get("chat_template_kwargs") == {"enable_thinking": False}
        assert next(again.requests())["prompt"] == [21, 5, 22]


def test_chat_template_arguments_that_would_do_nothing_are_refused(models, thinker):
    for target, arguments, options, message in (
        (thinker, {"enable_thinkng": False}, {}, "Did you mean 'enable_thinking'"),
        (thinker, {"enable_thinking": "false"}, {}, "with no quotes"),
        (thinker, {"tokenize": True}, {}, "takes no argument 'tokenize'"),
        (thinker, {"enable_thinking": object()}, {}, "is a JSON object"),
        (thinker, {"enable_thinking": False}, {"chat": False}, "--no-chat turns it off"),
        (models.path(), {"enable_thinking": False}, {}, "has none"),
    ):
        with pytest.raises(simlab.SimlabError, match=message):
            simlab.record(target, None, ["w1"], chat_template_kwargs=arguments, **options)


def test_chat_template_arguments_on_the_command_line(thinker, run, write):
    pair = ["--target", thinker, "--drafter", thinker, "--prompts", write("p.txt", "w1"), "--max-new-tokens", 3]
    for index, text in enumerate(("enable_thinking=false", "enable_thinking = False", '{"enable_thinking": false}')):
        run("record", *pair, "--chat-template-kwargs", text, "--out", f"{index}.parquet")
        request = next(simlab.load_trace(f"{index}.parquet").requests())
        assert request["prompt"] == [21, 5, 22]
    assert run.json("generate", *pair, "--chat-template-kwargs", text)["results"][0]["tokens"] == request["output"]
    assert "Did you mean 'enable_thinking'" in run.error("validate", *pair, "--chat-template-kwargs", "thinking=0")
    assert "write KEY=VALUE" in run.error("generate", *pair, "--chat-template-kwargs", "{enable_thinking: false}")
