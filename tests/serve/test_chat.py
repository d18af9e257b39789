import pytest
from tokenizers import Tokenizer, decoders, models

from qiln import Sampling
from qiln.tokenizer.spelling import Spelling
from qiln.tokenizer.tokenizer import wrap_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


def chat(server, messages=HELLO, **fields):
    fields = {"model": "tiny", "temperature": 0, **fields}
    return server.client.chat.completions.create(messages=messages, **fields)


def test_a_reply_equals_the_librarys(server, twin):
    reply = chat(server, model="sql", max_completion_tokens=12)
    want = twin.chat(HELLO, Sampling(max_tokens=12), "sql")
    message = reply.choices[0].message
    assert (reply.object, message.role, message.content) == (
        "chat.completion",
        "assistant",
        want.text,
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (want.prompt_tokens, 12)


def test_without_a_limit_a_reply_may_fill_the_context(server, twin):
    reply = chat(server, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (twin.ctx_len, "length")


def test_messages_are_taken_as_clients_send_them(server, twin):
    earlier = chat(server, max_tokens=4).choices[0].message
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "{{ two }}"}]
    sent = [{"role": "developer", "content": parts}, earlier.model_dump(), *HELLO]
    meant = [
        {"role": "system", "content": "One\n{{ two }}"},
        {"role": "assistant", "content": earlier.content},
        *HELLO,
    ]
    reply = chat(server, sent, max_tokens=8, user="me", store=False, metadata={"a": "b"})
    assert reply.choices[0].message.content == twin.chat(meant, Sampling(max_tokens=8)).text


def test_variables_reach_the_chat_template(server, twin):
    variables = {"chat_template_kwargs": {"bos_token": "Begin. "}}
    want = twin.tokenizer.encode("Begin. user: Hello\nassistant:", False)
    assert chat(server, max_tokens=1, extra_body=variables).usage.prompt_tokens == len(want)


def test_the_clients_own_accumulator_rebuilds_the_whole_reply(server):
    fields = {"n": 2, "seed": 4, "temperature": 1, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, max_tokens=10, **fields)
    with server.client.chat.completions.stream(
        model="tiny", messages=HELLO, max_tokens=10, **fields
    ) as stream:
        rebuilt = stream.until_done().current_completion_snapshot
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for got, want in zip(rebuilt.choices, whole.choices, strict=True):
        assert (got.message.role, got.message.content) == ("assistant", want.message.content)
        assert (got.finish_reason, got.logprobs) == (want.finish_reason, want.logprobs)


def test_logprobs_carry_each_tokens_bytes(server, twin):
    regex = "é日 the🙂"
    choice = chat(server, logprobs=True, top_logprobs=3, extra_body={"regex": regex}).choices[0]
    want = twin.chat(HELLO, Sampling(regex=regex, logprobs=3))
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == regex
    assert [entry.logprob for entry in entries] == want.logprobs
    tops = [[top.logprob for top in entry.top_logprobs] for entry in entries]
    assert tops == [list(top.values()) for top in want.top_logprobs]


def test_every_byte_of_a_byte_level_vocabulary_is_spelt(twin):
    spelling = Spelling(twin.tokenizer)
    assert sorted(map(spelling.raw, range(256))) == [bytes([byte]) for byte in range(256)]
    text = "".join(map(chr, range(0x800)))
    assert b"".join(map(spelling.raw, twin.tokenizer.encode(text, False))).decode() == text


@pytest.mark.parametrize(("token", "text"), [(0, " word"), (1, "\n"), (2, "bytes:\\xe2")])
def test_sentencepiece_tokens_are_spelt(token, text):
    backend = Tokenizer(models.BPE({"\u2581word": 0, "<0x0A>": 1, "<0xE2>": 2}, []))
    backend.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback()])
    assert Spelling(wrap_tokenizer(backend)).text(token) == text
