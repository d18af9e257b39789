"""Calls as upstream's scripts of several versions make them."""

import numpy as np
import pytest
from transformers import AutoConfig, GenerationConfig

from QEfficient import QEFFAutoModel, QEFFAutoModelForCausalLM, QEffAutoPeftModelForCausalLM
from QEfficient.generation.cloud_infer import QAICInferenceSession
from QEfficient.generation.text_generation_inference import TextGeneration
from QEfficient.peft.lora import QEffAutoLoraModelForCausalLM
from QEfficient.utils.generate_inputs import InputHandler
from QEfficient.utils.run_utils import ApiRunner
from qiln.store.manifest import read_package
from tests.support.adapters import random_peft_model, tiny_adapter
from tests.support.checkpoints import tiny_model
from tests.support.gguf_files import converted
from tests.support.oracle import model_logits, reference_greedy
from tests.support.qaic import stand_in_sdk
from tests.support.qefficient import CONTEXT, PROMPTS, assert_generated, refused

SMALL = {"ctx_len": CONTEXT, "num_cores": 1}
load = QEFFAutoModelForCausalLM.from_pretrained


def test_a_configs_differences_are_overrides(tiny_llama):
    config = AutoConfig.from_pretrained(tiny_llama)
    assert load(tiny_llama, config=config).model_hash == load(tiny_llama).model_hash
    config.num_hidden_layers = 1
    model = load(tiny_llama, config=config)
    assert model.num_layers == 1
    assert model.export_hash == load(tiny_llama, num_hidden_layers=1).model_hash


def test_the_second_argument_can_be_a_name(tiny_llama, expected):
    named = QEFFAutoModelForCausalLM(tiny_model(), pretrained_model_name_or_path=tiny_llama)
    model = QEFFAutoModelForCausalLM(tiny_model(), str(tiny_llama))
    assert not model.continuous_batching and named.tokenizer is not None
    model.export_and_compile(1, [0], prompt_len=8, ctx_len=CONTEXT, mxfp6=False)
    assert_generated(model.generate(prompts=PROMPTS), expected(PROMPTS))
    assert read_package(named.export_and_compile(**SMALL)).options.weights == "mxfp6"


def test_a_peft_model_in_memory(tiny_llama):
    modules = ["q_proj", "down_proj", "embed_tokens"]
    peft_model, ids = random_peft_model(tiny_llama, target_modules=modules), [5, 6, 7]
    before = model_logits(peft_model, ids)
    model = QEffAutoPeftModelForCausalLM(peft_model)
    assert (model.active_adapter, len(model.adapter_weights["default"])) == ("default", 10)
    np.testing.assert_array_equal(model_logits(peft_model, ids), before)
    model.compile(**SMALL)
    config = GenerationConfig(max_new_tokens=6)
    (got,) = model.generate(inputs=[ids], generation_config=config, do_sample=False).tolist()
    assert got == model_logits(peft_model, ids + got[:-1])[2:].argmax(-1).tolist()
    assert got != reference_greedy(tiny_llama, ids, 6)
    stopped = model.generate([ids], max_new_tokens=3, eos_token_id=got[0], pad_token_id=1)
    assert stopped.tolist() == [[got[0], 1, 1]]
    for name, value in {"do_sample": True, "num_beams": 2, "stopping_criteria": [min]}.items():
        with refused(NotImplementedError, name):
            model.generate([ids], max_new_tokens=2, **{name: value})


def test_generates_keywords(tiny_llama, tokenizer, expected, tmp_path, capsys):
    adapter = tiny_adapter(tiny_llama, tmp_path)
    lora = QEffAutoPeftModelForCausalLM.from_pretrained(
        pretrained_name_or_path=adapter, finite_adapters=True
    )
    assert isinstance(lora, QEffAutoLoraModelForCausalLM)
    options = {"stream": False, "automation": True, "runtime_ai100": True, "generation_len": 3}
    for model, more in ((load(tiny_llama), {}), (lora, {"prompt_to_adapter_mapping": []})):
        model.compile(**SMALL)
        info = model.generate(tokenizer, prompt=PROMPTS, **options, **more)
        assert_generated(info, expected(PROMPTS, 3))
        printed = capsys.readouterr().out
        assert printed.startswith("input=") and "Completion" not in printed
        with refused(ValueError, "has no sampler"):
            model.generate(tokenizer, PROMPTS, include_sampler=True)
        with refused(TypeError, "does not take colour"):
            model.generate(tokenizer, PROMPTS, colour=1)


def test_tuning_gets_a_notice_and_never_reaches_the_vendors_compiler(tiny_llama, tmp_path, capsys):
    model = load(tiny_llama, True, trust_remote_code=True, qaic_config={"enable_blocking": True})
    model.export(offload_pt_weights=True)
    tuning = {"use_onnx_subfunctions": True, "dynamo": True, "aic_hw_version": "ai200"}
    model.compile(batch_size=8, full_batch_size=32, **tuning, **SMALL)
    said = capsys.readouterr().err
    for name in (*tuning, "trust_remote_code", "enable_blocking", "offload_pt", "batch_size=8"):
        assert name in said
    with stand_in_sdk(tmp_path) as sdk:  # which refuses a flag that it does not know
        model.compile(full_batch_size=5, target="qaic", **tuning, **SMALL)
    assert "-aic-hw-version=ai200" in sdk.compiles[0]
    with refused(NotImplementedError, "kv_cache_prefix"):
        model.compile(full_batch_size=2, kv_cache_prefix="cache")


@pytest.mark.parametrize(("folder", "wanted"), [(True, "{}/m.gguf"), (False, "owner/repo:m.gguf")])
def test_a_gguf_file_names_the_model(folder, wanted, tmp_path):
    from QEfficient.transformers.models._origin import take_origin

    origin = take_origin(tmp_path if folder else "owner/repo", {"gguf_file": "m.gguf"})
    assert (origin.model, origin.overrides) == (wanted.format(tmp_path), {})


def test_the_modules_of_a_gguf_file(tmp_path):
    assert load(converted("mpt", tmp_path)).model.config.attn_config.alibi_bias_max == 8
    with refused(NotImplementedError, "GGUF"):
        _ = QEFFAutoModel.from_pretrained(converted("llama", tmp_path)).model


def test_an_unknown_tensor_is_one_warning(qpc, capsys):
    session, step = QAICInferenceSession(qpc()), {"input_ids": [[5]], "position_ids": [[0]]}
    for _ in range(2):
        got = session.run({**step, "attention_mask": [[1]]})["logits"]
    np.testing.assert_array_equal(got, session.run(step)["logits"])
    assert capsys.readouterr().err.count("attention_mask") == 1


def test_the_utilities(tiny_llama, tokenizer, expected):
    from QEfficient.utils.cache import QEFF_HOME

    assert QEFF_HOME.is_absolute()
    arguments = 1, tokenizer, AutoConfig.from_pretrained(tiny_llama), ["Hi"], 8, 12, None
    handler = InputHandler(*arguments)
    handler.prompt, ids = ["Oh, no"], tokenizer.encode("Oh, no")
    assert handler.prepare_pytorch_inputs().input_ids[0, : len(ids)].tolist() == ids
    assert handler.update_ort_outputs({"logits": 1})["past_key_values"] == []
    tokens = ApiRunner(*arguments).run_kv_model_on_ort(load(tiny_llama).export(), is_tlm=True)
    assert tokens.tolist() == expected(["Hi"], 4)


def test_the_type_of_the_torch_caches(tiny_llama, tokenizer):
    import torch

    model = QEFFAutoModelForCausalLM.from_pretrained(tiny_llama)
    runner = ApiRunner(1, tokenizer, model.config, "Hi", 8, 11, None, torch.float16)
    assert (
        runner.input_handler.prepare_pytorch_inputs().past_key_values[0][0].dtype == torch.float16
    )
    assert runner.input_handler.prepare_ort_inputs()["past_key.0"].dtype == np.float32
    wanted = reference_greedy(tiny_llama, tokenizer.encode("Hi"), 3)
    assert runner.run_kv_model_on_pytorch(model.model).tolist() == [wanted]


def test_clipping_a_tensor():
    from onnx import numpy_helper

    from QEfficient.base.onnx_transforms import FP16ClipTransform

    tensor = numpy_helper.from_array(np.array([1e9, -1e9, -np.inf, 2], np.float32), "x")
    assert [FP16ClipTransform.apply(tensor, "", 65504, -65504) for _ in range(2)] == [True, False]
    assert numpy_helper.to_array(tensor).tolist() == [65504, -65504, -np.inf, 2]


def test_a_row_cannot_go_on_from_kv_that_a_generation_overwrote(qpc, tokenizer):
    generator = TextGeneration(tokenizer, qpc())
    generator.run_prefill("Hi", 5)
    step = generator.prepare_decode_inputs()
    wanted = generator.session.run(step)["logits"]
    generator.generate("My name is", 3)
    with refused(ValueError, "overwritten the KV of slot 0"):
        generator.session.run(step)
    generator.run_prefill("Hi", 5)
    np.testing.assert_array_equal(generator.session.run(step)["logits"], wanted)


def test_the_printed_rates_count_no_idle_row(qpc, tokenizer):
    info = TextGeneration(tokenizer, qpc(batch_size=2)).generate(PROMPTS[:3], 3)
    assert f"Total token/sec is= {info.total_perf * 1.5:.2f}" in repr(info)
