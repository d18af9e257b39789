"""Draft heads. A miswired one still gives the right text, so their own logits are compared."""

import io
import json
import random
from dataclasses import replace

import numpy as np
import pytest

import qiln
from qiln import LLM, Sampling
from qiln.adapters.reader import read_adapter
from qiln.engine.batcher import Batcher
from qiln.engine.memory.manager import MemoryManager
from qiln.engine.requests.request import LoadedAdapter
from qiln.engine.speculation import shortlist
from qiln.engine.speculation.head import HeadDrafter
from qiln.engine.speculation.speculator import Speculator
from qiln.errors import OptionError, UnsupportedError
from qiln.options import Options
from qiln.pipeline import prepare
from qiln.targets.cpu.run.draft_head import CpuDraftHead
from tests.engine.schedules import assert_same, random_jobs, run_schedule, run_solo
from tests.engine.test_on_cpu import EXACT
from tests.fixtures.make_draft_fixtures import HEADS
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.draft_heads import (
    Watch,
    add_last_layer_head,
    add_mtp,
    assistant_oracle,
    mtp_oracle,
    tiny_assistant,
)
from tests.support.gguf_files import ARCHIVE, DRAFT_ARCHIVE, PROMPT, archived, converted
from tests.support.oracle import TOLERANCE, logit_error
from tests.vision.kits import asking, picture, seeing_checkpoint

REPLY = Sampling(max_tokens=36, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return add_mtp(tiny_checkpoint(tmp_path_factory.mktemp("qwen") / "model", "qwen3_5_text"))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return gemma_pair(tmp_path_factory.mktemp("gemma"), "gemma4")


def gemma_pair(folder, family):
    assistant = tiny_assistant(family)
    assistant.save_pretrained(folder / "assistant")
    return tiny_checkpoint(folder / "model", f"{family}_text"), folder / "assistant", assistant


def check_guesses(monkeypatch, model, oracle, **options):
    """Over chunks, pages, right and wrong guesses, and then again from the prefix cache."""
    prompt = [*PROMPT, *PROMPT[:15]]
    with LLM(model, **EXACT, speculate=False) as llm:
        (want,) = llm.generate([prompt], REPLY)
        assert llm.stats().drafted_tokens == 0
    watch = Watch(monkeypatch, prompt + want.token_ids)
    with LLM(model, **EXACT, prefill_chunk=20, draft_tokens=3, **options) as llm:
        for cached in (0, 32):
            (got,) = llm.generate([prompt], REPLY)
            assert (got.token_ids, got.logprobs) == (want.token_ids, want.logprobs)
            assert got.cached_tokens == cached
        assert 20 < llm.stats().accepted_tokens < llm.stats().drafted_tokens
    assert {len(guesses) for _, guesses, _ in watch.seen} == {0, 1, 2}
    for known, guesses, logits in watch.seen[::4]:
        assert logit_error(logits[None], oracle(known, guesses)[None]) <= TOLERANCE


def test_qwen_guesses_as_in_transformers(monkeypatch, qwen):
    check_guesses(monkeypatch, qwen, mtp_oracle(qwen))


def test_sparse_qwen_guesses_as_in_transformers(monkeypatch, tmp_path):
    family = "qwen3_5_moe_text"
    model = add_mtp(tiny_checkpoint(tmp_path / "model", family), family)
    check_guesses(monkeypatch, model, mtp_oracle(model))


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite", "deepseek_v3"])
def test_a_head_after_the_last_layer_guesses_as_in_transformers(monkeypatch, tmp_path, family):
    model = add_last_layer_head(tiny_checkpoint(tmp_path / "model", family), family)
    check_guesses(monkeypatch, model, mtp_oracle(model))


@pytest.mark.parametrize("family", ["gemma4", "gemma4_unified"])
def test_an_assistant_guesses_as_in_transformers(monkeypatch, tmp_path, family):
    model, folder, assistant = gemma_pair(tmp_path, family)
    head = qiln.compile(folder, weights="exact")
    check_guesses(monkeypatch, model, assistant_oracle(model, assistant), speculate=head)


def test_an_assistant_with_clusters_has_its_logits_where_they_are_scored(
    monkeypatch, gemma, tmp_path
):
    import torch

    settings = {"num_centroids": 10, "centroid_intermediate_top_k": 3}
    assistant = tiny_assistant(use_ordered_embeddings=True, **settings)
    assistant.masked_embedding.token_ordering.copy_(torch.arange(300) * 7 % 300)
    assistant.save_pretrained(tmp_path)
    watch = Watch(monkeypatch)
    with LLM(gemma[0], **EXACT, speculate=qiln.compile(tmp_path, weights="exact")) as llm:
        llm.generate([PROMPT], replace(REPLY, max_tokens=4))
    known, guesses, logits = watch.seen[0]
    want = assistant_oracle(gemma[0], assistant)(known, guesses)
    scored = want > want.min()
    assert scored.sum() == 90 and logit_error(logits[None, scored], want[None, scored]) <= TOLERANCE


@pytest.mark.parametrize("name", HEADS)
def test_a_converted_head_has_the_logits_of_its_original(monkeypatch, tmp_path, name):
    model, options, watch = converted(name, tmp_path, DRAFT_ARCHIVE), {}, Watch(monkeypatch)
    if not name.endswith("with-head"):
        options["speculate"] = qiln.compile(model, weights="exact")
        served = ("qwen3_5-with-head", DRAFT_ARCHIVE) if "qwen" in name else ("gemma4", ARCHIVE)
        model = converted(served[0], tmp_path, served[1])
    with LLM(model, **EXACT, ctx_len=64, **options) as llm:
        llm.generate([PROMPT[:-1]], Sampling(max_tokens=4, logit_bias={PROMPT[-1]: 100}))
    want = np.load(io.BytesIO(archived(DRAFT_ARCHIVE)[f"{name}.npy"]))
    assert logit_error(watch.seen[0][2][None], want[None]) <= TOLERANCE


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_any_schedule_gives_each_request_its_solo_logits(monkeypatch, request, tmp_path, family):
    monkeypatch.setattr(shortlist, "COMMON_TOKENS", 64)
    model, head = request.getfixturevalue(family), None
    if family == "gemma":
        model, head = model[0], prepare(model[1], Options())[0]
    rng, adapter = random.Random(family), tiny_adapter(model, tmp_path, target_modules=["q_proj"])
    with LLM(model, ctx_len=256, max_batch=5, threads=2, speculate=False) as llm:
        runner, fitted = llm.runner, read_adapter(adapter, llm.info)
        adapters = [None, None, LoadedAdapter(runner.load_adapter(fitted), fitted.digest)]
        jobs = random_jobs(rng, 12, 256, adapters)
        solo = run_solo(runner, jobs)
        texts = {
            id(job.prompt): job.prompt + t.outcome[0] for job, t in zip(jobs, solo, strict=True)
        }
        Watch(monkeypatch, lambda request: texts[id(request.prompt.tokens)])
        runner.limits = limits = replace(runner.limits, page_count=14)
        memory = MemoryManager(limits, 1000)
        drafter = HeadDrafter(CpuDraftHead(runner, head or llm.package), memory.pages)
        speculator = Speculator(drafter, limits, 4)
        batcher = Batcher(runner, prefill_chunk=17, memory=memory, speculator=speculator)
        assert_same(run_schedule(batcher, jobs, 256, rng, cancel_chance=0.003), solo)
        for job, trace in list(zip(jobs, solo, strict=True))[:3]:  # the second finds it cached
            for _ in range(2):
                assert_same(run_schedule(batcher, [job], 256, rng), [trace])
    counts = batcher.counts
    assert 100 < counts.accepted_tokens < counts.drafted_tokens
    assert counts.cached_tokens and batcher.scheduler.preemptions


def test_true_asks_for_the_head_or_else_for_lookup(monkeypatch, qwen, gemma):
    watch, sampling = Watch(monkeypatch), Sampling(max_tokens=12, logit_bias={5: 100})
    for model, has_head in ((gemma[0], False), (qwen, True)):
        with LLM(model, **EXACT, speculate=True) as llm:
            llm.generate([PROMPT], sampling)
            assert llm.stats().drafted_tokens and bool(watch.seen) == has_head


def test_the_default_formats_guess_nearly_alike(monkeypatch, qwen, gemma):
    watch, sampling = Watch(monkeypatch), Sampling(max_tokens=4, logit_bias={5: 100})
    for model, speculate, oracle in (
        (qwen, None, mtp_oracle(qwen)),
        (gemma[0], gemma[1], assistant_oracle(gemma[0], gemma[2])),
    ):
        with LLM(model, speculate=speculate) as llm:
            llm.generate([PROMPT], sampling)
        # A tiny random model magnifies any rounding at a few positions, so no single one decides.
        alike = [np.corrcoef(logits, oracle(*tokens))[0, 1] for *tokens, logits in watch.seen]
        assert np.median(alike) > 0.97
        watch.seen.clear()


def test_a_shortlist_has_the_same_logits_and_grows_with_the_text(monkeypatch, qwen):
    monkeypatch.setattr(shortlist, "COMMON_TOKENS", 32)
    monkeypatch.setattr(shortlist.Shortlist, "pays", lambda self, cost: True)
    watch, sampling = Watch(monkeypatch), Sampling(max_tokens=8, logit_bias={290: 100})
    with LLM(qwen, **EXACT, draft_tokens=2) as llm:
        llm.generate([[1, 100, 2]], sampling)
    listed, oracle = np.r_[0:32, 96:128, 288:300], mtp_oracle(qwen)
    (known, _, first), (_, guesses, _) = watch.seen[:2]
    want = oracle(known, [])
    assert logit_error(first[None, listed], want[None, listed]) <= TOLERANCE
    assert guesses == [listed[want[listed].argmax()]] != [want.argmax()]


@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "top_k": 2, "seed": 1}])
def test_a_head_guesses_the_same_from_half_of_its_scores(monkeypatch, qwen, settings):
    monkeypatch.setattr(shortlist, "COMMON_TOKENS", 192)
    monkeypatch.setattr(shortlist.Shortlist, "pays", lambda self, cost: True)
    monkeypatch.setattr(HeadDrafter, "chances", lambda self, request, most: [1.0] * most)
    watch, seen = Watch(monkeypatch), []
    for logprobs in None, 0:  # they need every logit
        with LLM(qwen, draft_tokens=3) as llm:
            llm.generate([[1, 100, 2]], replace(REPLY, logprobs=logprobs, **settings))
        seen.append(watch.seen.copy())
        watch.seen.clear()
    assert [each[:2] for each in seen[0]] == [each[:2] for each in seen[1]]
    for depth in range(3):
        assert any(
            (half[:192] != whole[:192]).any()
            for (_, guesses, half), (*_, whole) in zip(*seen, strict=True)
            if len(guesses) == depth
        )


def test_a_text_that_the_shortlist_misses_gets_the_whole_vocabulary():
    listed = shortlist.Shortlist(2**18, 32, [1])
    assert listed.pays(0.1)
    for token in range(2**17, 2**17 + 640, 32):
        listed.add(token)
    assert not listed.pays(0.1)


def test_a_useless_head_is_left_alone_until_it_improves(monkeypatch, qwen):
    watch, long = Watch(monkeypatch), replace(REPLY, max_tokens=240)
    monkeypatch.setattr(HeadDrafter, "cost", 0.25)
    with LLM(qwen, **EXACT) as llm:
        (result,) = llm.generate([[1, 2, 3]], long)
        wasted = llm.stats().drafted_tokens
        assert 0 < wasted < 15
        watch.text = [1, 2, 3, *result.token_ids]
        llm.generate([[1, 2, 3]], long)
        assert llm.stats().accepted_tokens > 20


def test_pages_from_disk_are_left_out_of_the_heads_view(monkeypatch, qwen, tmp_path):
    prompt, watch, step, lengths = PROMPT * 3, Watch(monkeypatch), CpuDraftHead.step, []

    def noting(head, chunks, blocks=None):
        lengths.append(chunks[0].start + len(chunks[0].tokens))
        return step(head, chunks, blocks)

    monkeypatch.setattr(CpuDraftHead, "step", noting)
    results = []
    for _ in range(2):
        lengths.clear()
        with LLM(qwen, **EXACT, prefix_cache_dir=tmp_path) as llm:
            results += llm.generate([prompt], replace(REPLY, max_tokens=5))
    assert results[0].logprobs == results[1].logprobs and results[1].cached_tokens == 96
    assert lengths[0] == 24 and all(np.isfinite(logits).all() for *_, logits in watch.seen)


def test_pictures_are_answered_alike_and_never_guessed(monkeypatch, tmp_path):
    model = add_mtp(seeing_checkpoint(tmp_path / "model", "qwen3_5"))
    question = asking(picture(90, 50), "What is this?")
    with LLM(model, **EXACT, speculate=False) as llm:
        want, placeholder = llm.chat(question, REPLY), llm.info.pictures.placeholder
    watch, step = Watch(monkeypatch), CpuDraftHead.step

    def tempted(head, chunks, blocks=None):
        result = step(head, chunks, blocks)
        result.logits[:, placeholder] = 1e4
        return result

    monkeypatch.setattr(CpuDraftHead, "step", tempted)
    with LLM(model, **EXACT) as llm:
        got = llm.chat(question, REPLY)
    assert (got.token_ids, got.logprobs) == (want.token_ids, want.logprobs)
    guessed = {token for _, guesses, _ in watch.seen for token in guesses}
    assert guessed and placeholder not in guessed


def test_an_export_holds_the_head_and_other_targets_go_without(qwen, gemma, tmp_path):
    import onnxruntime

    for name, model in (("own", qwen), ("separate", gemma[1])):
        export = qiln.export(model, tmp_path / name)
        file = export.with_name("model.draft.onnx") if name == "own" else export
        assert "rows" in [each.name for each in onnxruntime.InferenceSession(file).get_inputs()]
        built = [
            qiln.compile(each, tmp_path / f"{name}{i}") for i, each in enumerate((model, export))
        ]
        assert len({(each / "weights.bin").read_bytes() for each in built}) == 1
    with LLM(qwen, target="onnxruntime", ctx_len=64) as other, LLM(qwen, **EXACT) as llm:
        short = replace(REPLY, max_tokens=6)
        assert (
            other.generate([[1, 2]], short)[0].token_ids
            == llm.generate([[1, 2]], short)[0].token_ids
        )


def test_a_model_goes_on_without_a_head_that_is_damaged_or_missing(tmp_path, capsys):
    from safetensors.numpy import load_file, save_file

    model = add_mtp(tiny_checkpoint(tmp_path / "model", "qwen3_5_text"))
    tensors = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    files = {
        key: "head.safetensors" if key.startswith("mtp.") else "a.safetensors" for key in tensors
    }
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    save_file(
        {k: v for k, v in tensors.items() if files[k] == "a.safetensors"}, model / "a.safetensors"
    )
    head = {key: values for key, values in tensors.items() if key.startswith("mtp.")}
    fc = head["mtp.fc.weight"]
    for changed in (None, fc[:, :64].copy(), fc.astype(np.int8), fc):
        if changed is not None:
            save_file(head | {"mtp.fc.weight": changed}, model / "head.safetensors")
        with LLM(model, **EXACT) as llm:
            assert llm.info.has_draft_head == (changed is fc)
        told = "will go without its draft head" in capsys.readouterr().err
        assert told == (changed is not None and changed is not fc)


def test_a_head_cannot_run_alone_or_serve_another_model(qwen, gemma):
    with pytest.raises(UnsupportedError, match=r"is a draft head.*speculate"):
        LLM(gemma[1])
    with pytest.raises(OptionError, match="made for another model"):
        LLM(qwen, **EXACT, speculate=gemma[1])
