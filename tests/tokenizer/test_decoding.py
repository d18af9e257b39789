import random

import pytest
from tokenizers import Tokenizer, decoders, models

from qiln import Sampling
from qiln.tokenizer.detokenizer import Detokenizer
from qiln.tokenizer.stop_strings import StopStrings
from qiln.tokenizer.tokenizer import load_tokenizer, wrap_tokenizer
from tests.support.checkpoints import BOS, EOS, PAD
from tests.support.fake_runner import FakeRunner, reciting
from tests.support.sentencepiece import AS_IS, train_sentencepiece


def pushed(detokenizer, tokens):
    return "".join(map(detokenizer.push, tokens))


def saying(make_llm, tokenizer, reply, **options):
    """An LLM that answers the prompt [BOS] with this text, or these tokens."""
    tokens = tokenizer.encode(reply, add_special=False) if isinstance(reply, str) else reply
    return make_llm(FakeRunner(reciting([BOS, *tokens, EOS])), **{"stop_ids": (EOS,), **options})


@pytest.mark.parametrize("before", [[], [40, 41]])
def test_either_stop_token_ends_a_reply_alone_batched_and_streamed(make_llm, tokenizer, before):
    llm = saying(make_llm, tokenizer, [*before, PAD, 50, 51], stop_ids=(EOS, PAD))
    pieces = list(llm.stream([BOS]))
    for result in (llm.generate([[BOS]])[0], llm.generate([[1] * 4, [BOS]])[1], pieces[-1].result):
        assert (result.token_ids, result.finish_reason, result.stop_token) == (before, "stop", PAD)
        assert result.text == tokenizer.decode(before)
    assert [token for piece in pieces for token in piece.token_ids] == before


def test_ignore_eos_passes_the_models_stop_tokens_but_not_the_callers(make_llm, tokenizer):
    llm = saying(make_llm, tokenizer, [40, EOS, 41, 42])
    (result,) = llm.generate([[BOS]], Sampling(ignore_eos=True, stop_token_ids=[42]))
    assert (result.token_ids, result.stop_token) == ([40, EOS, 41], 42)


@pytest.mark.parametrize(
    ("stop", "max_tokens", "text", "reason"),
    [
        ("END", None, "x EN y ", "stop"),  # spans tokens, after a false start
        ("ENDING", None, "x EN y END z", "stop"),  # never completes: the model stops by itself
        ("END", 4, "x EN", "length"),  # still held when the tokens run out
        (["D z", "N y"], None, "x E", "stop"),
        ("x", None, "", "stop"),
    ],
)
def test_stop_strings(make_llm, tokenizer, stop, max_tokens, text, reason):
    llm = saying(make_llm, tokenizer, "x EN y END z")
    sampling = Sampling(stop=stop, max_tokens=max_tokens)
    assert "".join(piece.text for piece in llm.stream([BOS], sampling)) == text
    (result,) = llm.generate([[BOS]], sampling)
    assert (result.text, result.finish_reason) == (text, reason)


def test_stop_strings_agree_with_searching_the_whole_text():
    rng = random.Random(0)
    for _ in range(2000):
        stop, stops, whole, sent = (
            (stop := "".join(rng.choices("ab", k=4))),
            StopStrings([stop]),
            "",
            "",
        )
        while not stops.found and len(whole) < 20:
            fresh = "".join(rng.choices("abc", k=rng.randint(0, 3)))
            whole, sent = whole + fresh, sent + stops.push(fresh)
            assert stop.startswith(stops.held)
        assert sent + stops.held == whole.split(stop)[0]


@pytest.mark.parametrize("character", ["\U0001f600", "\u732b"])
def test_no_character_is_sent_in_halves(make_llm, tokenizer, character):
    llm = saying(make_llm, tokenizer, character * 4)
    for count in range(1, 9):
        sampling, text = Sampling(max_tokens=count), character * (count // len(character.encode()))
        assert "".join(piece.text for piece in llm.stream([BOS], sampling)) == text
        assert llm.generate([[BOS]], sampling)[0].text == text


def test_any_tokens_give_their_whole_decoding_but_for_an_unfinished_end(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        tokens = rng.choices(range(300), k=12)
        streaming, whole = Detokenizer(tokenizer, [BOS]), tokenizer.decode(tokens)
        text = pushed(streaming, tokens)
        assert whole in (text, f"{text}\ufffd")
        assert text + pushed(streaming, tokenizer.encode("a")) == f"{whole}a"


def test_a_prompts_broken_last_character_is_not_repeated(tokenizer):
    prompt, reply = tokenizer.encode("a \u732b")[:-1], tokenizer.encode("ok", add_special=False)
    assert pushed(Detokenizer(tokenizer, prompt), reply) == "ok"


def test_sentencepiece_keeps_its_spaces_and_its_byte_runs():
    pieces = ["\u2581the", "\u2581cat", "\u2581", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    smile = [3 + byte for byte in "\U0001f600".encode()]
    tokens = [0, 1, *smile, *smile, 2, 2, 1, *smile, *smile[:2]]
    whole = backend.decode(tokens[:-2])
    for split in range(1, len(tokens) - 2):  # the prompt may even end within a character
        prompt, reply = tokens[:split], tokens[split:]
        finished = next(
            n for n in range(split, 0, -1) if "\ufffd" not in backend.decode(tokens[:n])
        )
        expected = whole[len(backend.decode(tokens[:finished])) :]
        assert pushed(Detokenizer(wrap_tokenizer(backend), prompt), reply) == expected, split


@pytest.mark.parametrize("reply", ["a \ufffd", "\ufffd\ufffd"])
def test_a_real_replacement_character_ends_a_reply(make_llm, tokenizer, reply):
    llm = saying(make_llm, tokenizer, reply)
    assert "".join(piece.text for piece in llm.stream([BOS])) == reply
    assert llm.generate([[BOS]])[0].text == reply


@pytest.mark.parametrize("reply", ["the name", " two spaces", "\u732b \ufffd", "\nnew line"])
def test_a_sentencepiece_reply_has_no_added_space_but_a_continuation_has(make_llm, tmp_path, reply):
    reference, _ = train_sentencepiece(tmp_path, model_type="bpe", **AS_IS)
    (tmp_path / "chat_template.jinja").write_text("[INST] {{ messages[0].content }} [/INST]")
    tokenizer, question = load_tokenizer(tmp_path), [{"role": "user", "content": "Hi"}]
    prompt, answer = list(tokenizer.encode_chat(question)), reference.encode(reply)
    runner = FakeRunner(reciting([*prompt, *answer, 2], 700), vocab_size=700)
    llm = make_llm(runner, tmp_path, stop_ids=(2,))
    assert llm.chat(question).text == reference.decode(answer) == reply
    assert "".join(piece.text for piece in llm.stream(question)) == reply
    assert llm.generate([prompt])[0].text == f" {reply}"


@pytest.mark.parametrize("kind", ["special", "first byte", "last byte"])
def test_decoding_looks_at_each_token_a_few_times(make_llm, tokenizer, kind, monkeypatch):
    cat = tokenizer.encode("\u732b", add_special=False)
    token = {"special": PAD, "first byte": cat[0], "last byte": cat[-1]}[kind]
    decoded, decode = [], type(tokenizer).decode
    monkeypatch.setattr(
        type(tokenizer), "decode", lambda self, ids: decoded.extend(ids) or decode(self, ids)
    )
    pieces = list(saying(make_llm, tokenizer, [token] * 50).stream([BOS]))
    assert len(pieces[-1].result.token_ids) == 50
    assert len(decoded) <= 3 * 50


def test_a_far_too_long_text_is_refused_from_its_start(tokenizer, monkeypatch):
    text = "a few words, \u732b\n" * 20_000
    count = len(tokenizer.encode(text, add_special=False))
    assert not tokenizer.far_exceeds(text, count)
    assert not tokenizer.far_exceeds("<pad>" * 9000, 9000)
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: lengths.append(len(text)) or encode(text)
    )
    assert tokenizer.far_exceeds(text, 4096)
    assert sum(lengths) < len(text) / 10
