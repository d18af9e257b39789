import numpy as np
import openai
import pytest

from qiln import Sampling
from tests.support.checkpoints import BOS, CONTEXT, EOS
from tests.support.fake_runner import fake_llm
from tests.support.oracle import reference_greedy, reference_logits
from tests.support.serving import server_thread

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
IDS = [BOS, 40, 41, 42, 43]


def complete(server, prompt="Hello", **fields):
    fields = {"model": "tiny", "temperature": 0, **fields}
    return server.client.completions.create(prompt=prompt, **fields)


@pytest.mark.parametrize("model", ["tiny", "sql", "poems"])
def test_the_model_field_chooses_the_adapter(server, tiny_llama, adapter_dir, model):
    reply = complete(server, IDS, model=model, max_tokens=8, extra_body={"return_token_ids": True})
    base = reference_greedy(tiny_llama, IDS, 8)
    want = base if model == "tiny" else reference_greedy(tiny_llama, IDS, 8, adapter_dir / model)
    assert reply.choices[0].token_ids == list(want)
    assert (list(want) == list(base)) == (model == "tiny")
    assert (reply.model, reply.object) == (model, "text_completion")
    assert reply.choices[0].finish_reason == "length"


@pytest.mark.parametrize("prompts", [["One", "Two and three"], [IDS, IDS[:2]]])
def test_each_prompt_gets_n_choices_in_order(server, twin, prompts):
    reply = complete(server, prompts, n=2, seed=7, temperature=1, max_tokens=6)
    seeded = [Sampling(max_tokens=6, temperature=1, seed=seed) for seed in (7, 8)]
    want = [twin.generate([prompt], each)[0] for prompt in prompts for each in seeded]
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(r.text for r in want))
    assert len({choice.text for choice in reply.choices}) == 4
    assert reply.usage.prompt_tokens == want[0].prompt_tokens + want[2].prompt_tokens
    assert reply.usage.completion_tokens == sum(len(result.token_ids) for result in want)
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.5},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.6},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.2},
        {"logit_bias": {"70": 6}},
        {"regex": "[a-f]{9}"},
    ],
    ids=str,
)
def test_every_sampling_field_reaches_the_engine(server, twin, fields):
    common = {"temperature": 1, "seed": 3, "max_tokens": 40, "ignore_eos": True}
    reply = server.http.post("/v1/completions", json={"prompt": "Hi", **common, **fields}).json()
    want, plain = (twin.generate(["Hi"], Sampling(**common | f))[0].text for f in (fields, {}))
    assert reply["choices"][0]["text"] == want != plain


def test_the_defaults_are_openais_and_null_means_the_default(server, twin):
    body = {"prompt": "Hi", "seed": 1, "max_tokens": None, "temperature": None, "stop": None}
    reply = server.http.post("/v1/completions", json=body).json()
    want = twin.generate(["Hi"], Sampling(max_tokens=16, temperature=1, seed=1))[0]
    assert (reply["model"], reply["choices"][0]["text"]) == ("tiny", want.text)


def test_a_stream_adds_up_to_the_whole_reply(server):
    fields = {"n": 2, "seed": 5, "temperature": 1, "echo": True, "logprobs": 2}
    whole = complete(server, ["Añb", "C"], **fields)
    *chunks, last = complete(
        server, ["Añb", "C"], stream=True, stream_options={"include_usage": True}, **fields
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in chunks}) == 1 and len(chunks) > 8
    for want in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == want.index]
        assert "".join(part.text for part in parts) == want.text
        reasons = [part.finish_reason for part in parts]
        assert reasons == [None] * (len(parts) - 1) + [want.finish_reason]
        for name, values in want.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


@pytest.mark.parametrize("stream", [False, True])
def test_no_part_of_a_stop_string_is_sent(server, stream):
    letters = {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 100), "max_tokens": 12}
    full = complete(server, **letters).choices[0].text
    reply = complete(server, stop=["never", full[5:8]], stream=stream, **letters)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == full[: full.index(full[5:8])] != ""
    assert choices[-1].finish_reason == "stop"


def test_echo_scores_the_prompt_as_transformers_does(server, twin, tiny_llama):
    prompt = "the café is near"
    ids = twin.tokenizer.encode(prompt)
    choice = complete(server, prompt, echo=True, logprobs=3, max_tokens=0).choices[0]
    logits = np.asarray(reference_logits(tiny_llama, ids), np.float64)
    want = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scores = choice.logprobs
    assert choice.text == prompt
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert np.allclose(scores.token_logprobs[1:], want[range(len(ids) - 1), ids[1:]], atol=1e-3)
    best = [sorted(top.values(), reverse=True)[:3] for top in scores.top_logprobs[1:]]
    assert np.allclose(best, -np.sort(-want[:-1])[:, :3], atol=1e-3)
    assert {"bytes:\\xc3", "bytes:\\xa9"} < set(scores.tokens)
    for token, offset in zip(scores.tokens[1:], scores.text_offset[1:], strict=True):
        assert prompt.startswith("é" if token.startswith("bytes:") else token, offset)


@pytest.mark.parametrize("stream", [False, True])
def test_a_scored_prompt_is_always_followed_by_one_entry(server, tiny_llama, stream):
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "stream": stream}
    reply = complete(server, IDS, logit_bias={EOS: 100}, **fields)
    (choice,) = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    logits = np.asarray(reference_logits(tiny_llama, IDS), np.float64)
    want = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scores = choice.logprobs
    assert np.allclose(scores.token_logprobs[1:], want[range(5), [*IDS[1:], EOS]], atol=1e-3)
    assert choice.finish_reason == "stop" and len(scores.tokens) == len(scores.text_offset) == 6
    with pytest.raises(openai.BadRequestError, match="fills the context"):
        complete(server, [BOS] * CONTEXT, **fields)


def test_usage_counts_cached_tokens(server):
    prompt = [BOS, *range(100, 200)]
    cold, warm = (complete(server, prompt, max_tokens=1).usage for _ in range(2))
    assert cold.prompt_tokens_details.cached_tokens == 0
    assert 64 <= warm.prompt_tokens_details.cached_tokens < len(prompt)


def test_a_model_without_a_tokenizer_answers_in_token_ids(tmp_path):
    with server_thread(fake_llm(tmp_path)) as server:
        choice = complete(server, [1, 2], model="fake", max_tokens=3, logprobs=0).choices[0]
        want = server.llm.generate([[1, 2]], Sampling(max_tokens=3))[0].token_ids
        assert choice.token_ids == want
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in want]
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        assert "needs a tokenizer" in server.http.post("/v1/chat/completions", json=chat).text
