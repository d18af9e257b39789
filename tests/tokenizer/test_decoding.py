import random

import pytest
from tokenizers import Tokenizer, decoders, models

from qiln import Sampling
from qiln.tokenizer.decoding import Detokenizer, StopStrings
from tests.support.checkpoints import BOS, EOS, PAD
from tests.support.fake_runner import FakeRunner, reciting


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
        streaming = Detokenizer(tokenizer.decode, [BOS])
        text = tokenizer.decode(tokens).rstrip("\ufffd")
        assert "".join(map(streaming.push, tokens)) == text
        assert Detokenizer(tokenizer.decode, [BOS]).finish(tokens) == text


def test_a_prompts_broken_last_character_is_not_repeated(tokenizer):
    prompt, reply = tokenizer.encode("a \u732b")[:-1], tokenizer.encode("ok", add_special=False)
    assert Detokenizer(tokenizer.decode, prompt).finish(reply) == "ok"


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
        assert "".join(map(Detokenizer(backend.decode, prompt).push, reply)) == expected, split
        assert Detokenizer(backend.decode, prompt).finish(reply) == expected
