"""OpenAI's batch files. Its package's types read the bodies, and `LLM` gives the replies."""

import json
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from qiln import Sampling

HI = [{"role": "user", "content": "hi"}]


def request(label, url="/v1/chat/completions", **body):
    return {"custom_id": label, "method": "POST", "url": url, "body": {"temperature": 0, **body}}


def save(*lines):
    Path("in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def load(text=None):
    return [json.loads(line) for line in (text or Path("out.jsonl").read_text()).split("\n")[:-1]]


def test_each_request_gets_its_response_and_failed_ones_are_tried_again(run, llm):
    lines = [
        request("chat", model="gpt-4o-mini", messages=HI, max_completion_tokens=3),
        request("text", "/v1/completions", prompt="hi", n=2),
        request("hot", messages=HI, temperature=9),
        request("chat", messages=HI),
        request("image", "/v1/images/generations"),
    ]
    save(*lines)
    status, _, err = run("in.jsonl", "--max-tokens=5", "--output=out.jsonl")
    assert status == 2 and "'gpt-4o-mini' are answered by" in err and "chatcmpl" not in err
    chat, text, hot, repeat, image = got = load()
    assert [line["custom_id"] for line in got] == [line["custom_id"] for line in lines]
    assert {tuple(line) for line in got} == {("id", "custom_id", "response", "error")}
    (choice,) = ChatCompletion.model_validate(chat["response"]["body"]).choices
    assert choice.message.content == llm.chat(HI, Sampling(max_tokens=3)).content
    choices = Completion.model_validate(text["response"]["body"]).choices
    assert [c.text for c in choices] == [llm.generate("hi", Sampling(max_tokens=5))[0].text] * 2
    assert hot["response"]["status_code"] == 400
    assert hot["response"]["body"]["error"]["param"] == "temperature"
    assert "custom_id" in repeat["error"]["message"] and image["response"] is None
    save(*lines[:2], *(request(label, messages=HI) for label in "abc"))
    assert run("in.jsonl", "--max-tokens=5", "--output=out.jsonl")[0] == 0
    assert load()[:2] == [chat, text]
    assert [line["response"]["body"]["usage"]["completion_tokens"] for line in load()[2:]] == [
        5
    ] * 3


def test_a_model_names_an_adapter_and_a_misspelt_one_is_not_the_base(run, llm, adapter):
    save(*(request(name, model=name, messages=HI, max_tokens=4) for name in ("sql", "sqk")))
    tuned, misspelt = load(run("in.jsonl", f"--adapter=sql={adapter}")[1])
    want = [llm.chat(HI, Sampling(max_tokens=4), name).content for name in ("sql", None)]
    assert tuned["response"]["body"]["choices"][0]["message"]["content"] == want[0] != want[1]
    assert "no model 'sqk'" in misspelt["error"]["message"]


def test_a_batch_is_known_by_a_first_line_of_any_length(run):
    save(request("long", messages=[{"role": "user", "content": "hi " * 3000}]))
    (line,) = load(run("in.jsonl")[1])
    assert line["response"]["body"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("flag", ["--system=x", "--regex=a", "--ray=local", "--output=out.csv"])
def test_a_flag_that_cannot_apply_is_refused(run, flag):
    save(request("a", messages=HI))
    status, out, err = run("in.jsonl", flag)
    assert (status, out) == (2, "") and flag.partition("=")[0] in err
