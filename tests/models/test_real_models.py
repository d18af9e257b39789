"""Published checkpoints, by their hub ids, against transformers."""

import pytest

import qiln
from tests.graph.graphs import StockSession
from tests.models.stepping import open_model
from tests.support.oracle import assert_logits_match, reference_logits

PROMPT = "The potter lit the kiln at dawn, and by evening the"
NEW_TOKENS = 16


@pytest.fixture(
    scope="module",
    params=[
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.slow),
        pytest.param("distilbert/distilgpt2", marks=pytest.mark.slow),
        pytest.param("EleutherAI/pythia-70m", marks=pytest.mark.slow),
    ],
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def llm(name):
    with open_model(name) as llm:
        yield llm


@pytest.fixture(scope="module")
def prompt(llm):
    return llm.tokenizer.encode(PROMPT)


@pytest.fixture(scope="module")
def generated(llm, prompt):
    sampling = qiln.Sampling(max_tokens=NEW_TOKENS, ignore_eos=True)
    return llm.generate([prompt], sampling)[0].token_ids


def test_logits_and_greedy_tokens_match_transformers(name, llm, prompt, generated):
    ids = prompt + generated
    want = reference_logits(name, ids)
    assert_logits_match(llm.logits(ids), want)
    # If each token is the reference's choice after those before it, the whole sequence is too.
    assert generated == want[len(prompt) - 1 : -1].argmax(-1).tolist()
    assert len(generated) == NEW_TOKENS


def test_stock_onnx_runtime_gives_the_same_tokens(name, prompt, generated):
    session = StockSession(qiln.export(name), ctx_len=64)
    tokens = [session.step([(0, prompt)], 32).argmax()]
    for position in range(len(prompt), len(prompt) + NEW_TOKENS - 1):
        tokens.append(session.step([(position, tokens[-1:])], 1).argmax())
    assert tokens == generated
