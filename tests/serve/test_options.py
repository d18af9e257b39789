"""Fields and flags beyond the protocols' own, and several models in one server."""

import json
import shutil
import threading

import pytest

from qiln import LLM, Sampling
from qiln.errors import OptionError
from qiln.serve.app import create_app
from tests.support.checkpoints import EOS, VOCAB
from tests.support.fake_runner import FakeRunner, fake_llm, noise
from tests.support.serving import server_process, server_thread

ASK = [{"role": "user", "content": "Hi"}]
RECOMMENDED = {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.7}


def text(server, **fields):
    body = {"messages": ASK, "max_tokens": 24, "seed": 1, **fields}
    return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"][
        "content"
    ]


def test_recommended_sampling_fills_only_what_is_left_out(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **RECOMMENDED}))

    def want(server, **settings):
        return server.llm.chat(ASK, Sampling(max_tokens=24, seed=1, **settings)).text

    with server_thread(LLM(folder, threads=1)) as server:
        assert text(server) == want(server, **RECOMMENDED) != want(server, temperature=1)
        assert text(server, top_k=50) == want(server, **{**RECOMMENDED, "top_k": 50})
        assert text(server, temperature=0) == want(server) != want(server, repetition_penalty=1.7)
    with server_thread(LLM(folder, threads=1), recommended_sampling=False) as server:
        assert text(server) == want(server, temperature=1)


def test_choices_min_tokens_and_a_continued_message(server, twin):
    assert text(server, choices=["yes", "né"]) in ("yes", "né")
    eager = {"prompt": "Hi", "logit_bias": {EOS: 100}, "min_tokens": 5}
    assert server.http.post("/v1/completions", json=eager).json()["usage"]["completion_tokens"] == 5
    begun = [*ASK, {"role": "assistant", "content": "So"}]
    want = twin.generate("user: Hi\nassistant: So", Sampling(max_tokens=24))[0].text
    assert text(server, messages=begun, continue_final_message=True, temperature=0) == want


def test_tokens_go_there_and_back(server, twin):
    reply = server.http.post("/tokenize", json={"prompt": "é " * 200}).json()
    assert reply["tokens"] == twin.tokenizer.encode("é " * 200) and reply["count"] > twin.ctx_len
    back = server.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()
    assert back["prompt"] == "<s>" + "é " * 200
    assert server.http.post("/tokenize", json={"messages": ASK}).json()["tokens"] == twin.check(ASK)
    assert f"id {VOCAB}" in server.http.post("/detokenize", json={"tokens": [VOCAB]}).text


def test_model_chooses_among_several(tiny_llama, tiny_gpt2, adapter_dir, twin, tmp_path):
    flags = ["--weights", "exact", "--kv", "float32", f"--adapter=sql={adapter_dir / 'sql'}"]
    with (
        server_process(tmp_path / "log", tiny_llama, tiny_gpt2, *flags) as server,
        LLM(tiny_gpt2, weights="exact", kv="float32", threads=1) as other,
    ):
        names = [model.id for model in server.client.models.list()]
        assert names == [str(tiny_llama), "sql", str(tiny_gpt2)]
        engines = [(twin, None), (twin, "sql"), (other, None)]
        want = [llm.chat(ASK, Sampling(max_tokens=24), adapter).text for llm, adapter in engines]
        assert [text(server, model=name, temperature=0) for name in names] == want
        assert text(server, temperature=0) == want[0] != want[2]
        assert server.metric("qiln_steps_total", model=names[2]) > 0


def test_models_take_turns_at_the_cores(tiny_llama):
    order, stepping = [], threading.Lock()

    def model_named(name):
        def model(history, adapter):
            assert stepping.acquire(blocking=False)
            order.append(name)
            threading.Event().wait(0.002)  # which lets the other thread run, if it may
            stepping.release()
            return noise(history, adapter)

        return fake_llm(tiny_llama, FakeRunner(model))

    with model_named("a") as one, model_named("b") as two:
        create_app({"a": one, "b": two})
        for generation in [llm.submit([1], Sampling(max_tokens=40)) for llm in (one, two)]:
            generation.result()
        with pytest.raises(OptionError, match="two models or adapters have the name 'fake'"):
            create_app([one, two])
    assert "ab" * 5 in "".join(order)
