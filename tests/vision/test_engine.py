"""What Qiln promises for text holds for pictures: adapters, caches, and no stall beside a tower."""

import copy
import os
import shutil
import threading
import warnings

import pytest

from qiln import Sampling
from qiln.engine.source_runner import SourceRunner
from qiln.errors import EngineError
from tests.models.stepping import open_model
from tests.support.oracle import assert_logits_differ, assert_logits_match, reference_model
from tests.vision.kits import asking, picture, reference_chat_logits, seeing_checkpoint

PHOTO = picture(90, 50)
TILES = 7
QUESTION = asking(PHOTO, "What is this?")
SCORED = Sampling(max_tokens=4, ignore_eos=True, logprobs=0)
TARGETS = {
    "everywhere": {"target_modules": r".*\.(q_proj|down_proj|fc1|proj)"},
    "tower": {"target_modules": r".*vision_model.*\.(v_proj|fc2)", "use_dora": True},
    "projector": {"target_modules": ["o_proj"], "modules_to_save": ["modality_projection.proj"]},
    "text": {"target_modules": r".*text_model.*\.q_proj"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_checkpoint(tmp_path_factory.mktemp("idefics3"), "idefics3")


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    folders = {name: tmp_path_factory.mktemp(name) for name in TARGETS}
    for name, settings in TARGETS.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = LoraConfig(r=4, lora_alpha=16, init_lora_weights=False, **settings)
            tuned = get_peft_model(copy.deepcopy(reference_model(folder)), config)
            for key, weight in tuned.named_parameters():
                if "modules_to_save" in key:
                    weight.data += 0.1 * torch.randn_like(weight)
            tuned.save_pretrained(folders[name])
    return folders


@pytest.fixture
def runs(monkeypatch):
    """Of the tower. While `gate` is clear, a run waits."""

    class Runs(list):
        gate, entered = threading.Event(), threading.Event()

    seen, run = Runs(), SourceRunner._run
    seen.gate.set()

    def counted(self, graph, source, *rest):
        seen.append(source.digest)
        seen.entered.set()
        assert seen.gate.wait(60)
        return run(self, graph, source, *rest)

    monkeypatch.setattr(SourceRunner, "_run", counted)
    return seen


def test_each_request_has_its_own_adapter_in_the_tower_too(folder, adapters, runs):
    base = reference_chat_logits(folder, QUESTION)
    with open_model(folder, ctx_len=256, max_batch=5, adapters=adapters) as llm:
        together = llm.generate([QUESTION] * 5, SCORED, [None, *adapters])
        assert len(runs) == 4 * TILES  # the text's adapter shares the base model's rows
        for (name, adapter), result in zip(adapters.items(), together[1:], strict=True):
            want = reference_chat_logits(folder, QUESTION, adapter)
            assert_logits_differ(want, base)
            llm.clear_prefix_cache()
            assert_logits_match(llm.logits(QUESTION, name), want)
            assert llm.generate([QUESTION], SCORED, [name])[0].logprobs == result.logprobs


def test_an_exported_adapter_changes_the_tower(folder, adapters):
    adapter = adapters["everywhere"]
    with open_model(folder, "onnxruntime", ctx_len=256, adapters={"a": adapter}) as llm:
        for name, path in (("a", adapter), (None, None)):
            want = reference_chat_logits(folder, QUESTION, path)
            assert_logits_match(llm.logits(QUESTION, name), want)


def test_a_second_question_skips_the_tower_even_after_a_restart(folder, runs, tmp_path):
    second = asking(PHOTO, "And its colour?")
    with open_model(folder, ctx_len=256, prefix_cache_dir=tmp_path) as llm:
        llm.chat(QUESTION, SCORED)
        again = llm.chat(second, SCORED)
    with open_model(folder, ctx_len=256, prefix_cache_dir=tmp_path) as llm:
        restarted = llm.chat(second, SCORED)
    assert len(runs) == TILES and again.cached_tokens and restarted.cached_tokens
    with open_model(folder, ctx_len=256, prefix_cache=False) as llm:
        fresh = [llm.chat(second, SCORED).logprobs for _ in range(2)]
    assert len(runs) == 3 * TILES and fresh == [again.logprobs, restarted.logprobs]


def test_text_goes_on_while_a_tower_runs_and_a_waiting_request_can_be_cancelled(folder, runs):
    with open_model(folder, ctx_len=256) as llm:
        assert llm.generate("Only text", SCORED) and not llm._batcher.spans.runner._runners
        runs.gate.clear()
        seeing, dropped = llm.submit_all([QUESTION, asking(picture(50, 50))], SCORED)
        assert runs.entered.wait(60)
        assert len(llm.generate("More text", SCORED)[0].token_ids) == 4
        dropped.cancel()
        assert dropped.result().finish_reason == "cancelled"
        runs.gate.set()
        assert len(seeing.result().token_ids) == 4 and len(runs) == TILES
        assert not llm._batcher.spans.held and not llm._batcher.spans.waiting


def test_a_picture_is_answered_when_the_disk_cache_cannot_be_written(folder, tmp_path):
    with open_model(folder, ctx_len=256, prefix_cache_dir=tmp_path / "cache") as llm:
        shutil.rmtree(tmp_path / "cache")
        (tmp_path / "cache").mkdir()
        (tmp_path / "cache" / f"qiln-prefixes-{os.geteuid()}").symlink_to(tmp_path)
        assert len(llm.chat(QUESTION, SCORED).token_ids) == 4


def test_the_collector_may_close_a_model_on_its_towers_thread(folder, monkeypatch):
    llm, run = open_model(folder, ctx_len=256), SourceRunner._run

    def collected(*arguments):
        llm._close()  # the finalizer
        return run(*arguments)

    monkeypatch.setattr(SourceRunner, "_run", collected)
    with pytest.raises(EngineError, match="closed"):
        llm.chat(QUESTION, SCORED)
    llm._worker._thread.join(10)
    assert not llm._worker._thread.is_alive()
