"""The torch module by itself, and its session on the CPU and on CUDA."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from qiln import Sampling
from qiln.errors import CapacityError, OptionError, RequestError, TargetError
from qiln.graph import ops
from qiln.models import FAMILIES
from qiln.pipeline import recipe_for
from qiln.runner import Chunk
from qiln.targets.torch import session as torch_session
from qiln.targets.torch.module import BLOCKS, GraphModule
from tests.models.stepping import open_model
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import (
    assert_logits_differ,
    assert_logits_match,
    logit_error,
    mean_kl,
    model_logits,
    reference_logits,
)
from tests.targets.platforms import CTX_LEN, CUDA, FLOAT16_TOLERANCE, TORCH, needs_cuda, random_ids
from tests.vision.kits import asking, picture, reference_chat_logits, seeing_checkpoint

IDS = random_ids(CTX_LEN)


def test_every_block_op_has_an_implementation():
    declared = {name for name, kind in vars(ops).items() if kind in ops.Op.__subclasses__()}
    assert "Attention" in declared and declared <= set(BLOCKS)


def test_the_module_prefills_and_decodes_in_a_callers_cache(tiny_llama):
    module, want = (
        GraphModule(recipe_for(tiny_llama).model.graph()),
        reference_logits(tiny_llama, IDS[:6]),
    )
    caches = tuple((torch.zeros(2, 2, 8, 16), torch.zeros(2, 2, 8, 16)) for _ in range(2))
    slot = torch.tensor([[1]])
    first = module(
        input_ids=torch.tensor([[*IDS[:5], 0, 0]]),
        position_ids=torch.tensor([[0, 1, 2, 3, 4, -1, -1]]),
        past_key_values=caches,
        batch_index=slot,
    )
    second = module(torch.tensor([IDS[5:6]]), torch.tensor([[5]]), first["past_key_values"], slot)
    assert_logits_match(torch.cat([first.logits[0], second["logits"][0]]), want[4:])
    assert not second.past_key_values[0][0][0].any()
    with pytest.raises(RequestError, match="position 8 is beyond"):
        module(torch.tensor([[1]]), torch.tensor([[8]]), caches)


def test_the_module_takes_a_left_padded_mask(tiny_gpt2):
    module = GraphModule(recipe_for(tiny_gpt2).model.graph())
    ids, mask = torch.tensor([[0, 0, *IDS[:3]], IDS[:5]]), torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    got = module(ids, attention_mask=mask).logits[:, 0]
    assert_logits_match(got, reference_logits(tiny_gpt2, IDS[:5])[[2, 4]])
    assert module.blocks[0].table is module.blocks[-1].projection.weight  # still tied


def test_float16_kv_rounds_a_little(tiny_llama):
    with TORCH.open(tiny_llama, kv="float16") as llm:
        assert 1e-5 < logit_error(llm.logits(IDS), reference_logits(tiny_llama, IDS)) < 5e-3


def test_a_16_bit_checkpoint_runs_in_float32_on_the_cpu(tmp_path):
    folder = tiny_checkpoint(tmp_path, dtype="bfloat16")
    with TORCH.open(folder) as llm:
        assert_logits_match(llm.logits(IDS), reference_logits(folder, IDS))


def test_devices_that_are_not_there_are_refused(tiny_llama):
    with pytest.raises(OptionError, match="cpu, cuda or cuda:N"):
        TORCH.open(tiny_llama, torch_device="gpu")
    with pytest.raises(TargetError, match=r"sees [0-9]+ CUDA devices"):
        TORCH.open(tiny_llama, torch_device="cuda:99")


class FirstWorkReplayer:
    """As a CUDA graph does, keeps running the work that it was first given for a key."""

    def __init__(self):
        self.works = {}

    def __len__(self):
        return len(self.works)

    def run(self, key, work, given):
        return self.works.setdefault(key, work)(given)


def expert_adapter(folder, destination):
    experts = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
    return tiny_adapter(folder, destination, target_modules=["q_proj"], **experts)


@pytest.mark.parametrize(
    "platform", [TORCH, pytest.param(CUDA, marks=needs_cuda)], ids=["cpu", "cuda"]
)
def test_recorded_steps_serve_growing_spans_experts_and_adapters(platform, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_session, "SHORTEST_RECORDED_SPAN", 8)
    folder = tiny_checkpoint(tmp_path / "model", "mixtral")
    adapter = expert_adapter(folder, tmp_path / "adapter")
    base, tuned = reference_logits(folder, IDS), reference_logits(folder, IDS, adapter)
    assert_logits_differ(tuned, base)
    with platform.open(folder, adapters={"tuned": adapter}) as llm:
        runner = llm.runner
        if platform is TORCH:
            runner.session.replayer = FirstWorkReplayer()
        for slot in (0, 2):
            runner.step([Chunk(IDS[:11], 0, [slot], adapter=slot // 2, wanted=0)])
        for at in range(11, CTX_LEN):
            steps = [Chunk(IDS[at : at + 1], at, [slot], adapter=slot // 2) for slot in (0, 2)]
            assert_logits_match(runner.step(steps[:1]).logits, base[at : at + 1])
            assert_logits_match(runner.step(steps).logits, [base[at], tuned[at]])
        assert len(runner.session.replayer) == 8  # two kinds each of prefill and decode, two spans


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_model_that_sees_replays_its_text_and_not_its_pictures(family, tmp_path):
    folder, question = seeing_checkpoint(tmp_path, family), asking(picture(90, 50), "What?")
    with open_model(folder, "torch", torch_device="cpu", ctx_len=128, prefill_chunk=64) as llm:
        replayer = llm.runner.session.replayer = FirstWorkReplayer()
        want = reference_logits(folder, IDS[:6])
        assert_logits_match(llm.logits(IDS[:6]), want)
        assert len(replayer)
        chosen = llm.generate([question], Sampling(max_tokens=1, temperature=0, logprobs=0))[0]
        last = reference_chat_logits(folder, question)[-1]
        assert chosen.logprobs[0] == pytest.approx(last.max() - np.logaddexp.reduce(last), abs=1e-4)


@needs_cuda
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_on_cuda_in_float32(family, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", family, dtype="bfloat16", tokenizer=False)
    adapter = tiny_adapter(folder, tmp_path / "adapter")
    with CUDA.open(folder, kv="float32", adapters={"tuned": adapter}) as llm:
        for name, source in ((None, None), ("tuned", adapter)):
            want = reference_logits(folder, IDS, source)
            assert_logits_match(llm.logits(IDS, adapter=name), want)
            chunk = Chunk(IDS[:21], 0, [1], adapter=int(bool(name)))
            assert_logits_match(llm.runner.step([chunk]).logits, want[20:21])


@needs_cuda
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_types_on_cuda_lose_no_more_than_transformers(family, dtype, tmp_path):
    from transformers import AutoModelForCausalLM

    folder = tiny_checkpoint(tmp_path, family, dtype=dtype, tokenizer=False)
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    want = reference_logits(folder, IDS)

    def loss(got):  # a median, since rounding can send the odd token to another expert
        return np.median(list(map(mean_kl, want, got)))

    with CUDA.open(folder) as llm:
        assert llm.runner.session.dtype == getattr(torch, dtype)
        assert 0 < loss(llm.logits(IDS)) <= 2 * loss(model_logits(peer, IDS))
        (padded,) = llm.runner.step([Chunk(IDS[:21], 0, [1])]).logits
        assert np.isfinite(padded).all()


@needs_cuda
def test_mixed_adapters_in_float16_on_cuda(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", dtype="float16")
    adapters = {str(r): tiny_adapter(folder, tmp_path / str(r), seed=r, r=r) for r in (3, 8)}
    platform, names = replace(CUDA, tolerance=FLOAT16_TOLERANCE), ["3", None, "8", "8", "3"]
    prompts = [random_ids(length) for length in (4, 17, 9, 1, 20)]
    with platform.open(folder, adapters=adapters) as llm:
        results = llm.generate(prompts, Sampling(max_tokens=12, ignore_eos=True), adapters=names)
    for prompt, name, result in zip(prompts, names, results, strict=True):
        platform.assert_greedy(folder, prompt, result.token_ids, 12, adapters.get(name))


@needs_cuda
def test_a_cache_too_large_for_the_gpu_says_what_to_lower(tiny_llama):
    with pytest.raises(CapacityError, match="lower max_batch"):
        CUDA.open(tiny_llama, max_batch=4096, ctx_len=2**20)
