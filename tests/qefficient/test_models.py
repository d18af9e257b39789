"""The three model classes."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import QEfficient
from QEfficient import QEFFAutoModelForCausalLM, QEffAutoPeftModelForCausalLM
from QEfficient.generation.cloud_infer import QAICInferenceSession
from QEfficient.generation.text_generation_inference import TextGeneration
from QEfficient.peft.lora import QEffAutoLoraModelForCausalLM
from QEfficient.utils.run_utils import ApiRunner
from qiln.store.manifest import read_package
from qiln.targets import get_target
from tests.support.adapters import random_peft_model, tiny_adapter
from tests.support.checkpoints import PAD, tiny_checkpoint, tiny_model, tiny_multimodal
from tests.support.oracle import (
    assert_logits_match,
    model_logits,
    reference_greedy,
    reference_logits,
    reference_model,
)
from tests.support.qefficient import CONTEXT, PROMPTS, assert_generated, expected_ids, refused

SMALL = {"ctx_len": CONTEXT, "num_cores": 1}


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        "a": tiny_adapter(tiny_llama, folder / "a", seed=1, target_modules=["q_proj", "v_proj"]),
        "b": tiny_adapter(tiny_llama, folder / "b", seed=2, target_modules=["up_proj"], r=6),
    }


def test_wrapping_a_model_in_memory(tokenizer):
    import torch

    original = tiny_model("gpt2")
    model = QEFFAutoModelForCausalLM(original)
    assert (model.model_name, model.num_layers) == ("GPT2LMHeadModel", 2)
    assert model.continuous_batching is False
    assert model.onnx_path is model.qpc_path is model.tokenizer is None
    assert model.get_model_config["n_embd"] == 64
    assert isinstance(model.model, torch.nn.Module) and model.model.config is original.config
    assert repr(model) == f"QEFFAutoModelForCausalLM\n{model.model!r}"
    model.compile(**SMALL)
    first = model.generate(tokenizer, ["Hi"], generation_len=1).generated_ids[0][0, 0]
    assert first == model_logits(original, tokenizer.encode("Hi"))[-1].argmax()
    with refused(ValueError, "needs a tokenizer"):
        model.generate(prompts=["Hi"])
    for headless in (original.transformer, "gpt2"):
        with refused(TypeError, "no output head"):
            QEFFAutoModelForCausalLM(headless)


def test_transform_and_form_factors(tiny_llama):
    model = QEFFAutoModelForCausalLM.from_pretrained(tiny_llama)
    assert QEfficient.transform(model) is model
    with refused(TypeError, "wrapper"):
        QEfficient.transform(tiny_model())
    with refused(NotImplementedError, "edge"):
        QEfficient.transform(model, form_factor="edge")
    with refused(NotImplementedError, "edge"):
        QEfficient.export(str(tiny_llama), form_factor="edge")


def test_the_hash_follows_config_weights_and_batching():
    original = tiny_model()
    model = QEFFAutoModelForCausalLM(original)
    before = model.model_hash
    assert re.fullmatch("[0-9a-f]{16}", before)
    assert QEFFAutoModelForCausalLM(tiny_model()).model_hash == before
    assert QEFFAutoModelForCausalLM(original, True).model_hash != before
    assert QEFFAutoModelForCausalLM(tiny_model(rms_norm_eps=1e-3)).model_hash != before
    original.lm_head.weight.data[5, 5] += 1
    assert model.model_hash != before


def test_export_and_compile_paths(tiny_llama, tmp_path):
    model = QEFFAutoModelForCausalLM.from_pretrained(tiny_llama)
    onnx = model.export(tmp_path / "out")
    assert onnx == model.onnx_path == tmp_path / f"out-{model.model_hash}/LlamaForCausalLM.onnx"
    written = onnx.stat().st_mtime_ns
    package = model.compile()
    assert isinstance(package, Path) and package == model.qpc_path
    assert package.is_relative_to(onnx.parent) and onnx.stat().st_mtime_ns == written
    shapes = json.loads((package.parent / "specializations.json").read_text())["specializations"]
    assert shapes == [{"batch_size": "1", "seq_len": n, "ctx_len": "128"} for n in ("32", "1")]
    other = QEFFAutoModelForCausalLM.from_pretrained(tiny_llama)
    assert other.compile(onnx, tmp_path / "qpc").is_relative_to(tmp_path / "qpc")
    assert other.onnx_path == onnx


def test_newer_and_older_keywords(tiny_llama):
    model = QEFFAutoModelForCausalLM.from_pretrained(tiny_llama)
    package = model.compile(
        prefill_seq_len=4, mxfp6_matmul=True, mxint8_kv_cache=True, num_devices=2
    )
    assert model.compile(prompt_len=4, mxfp6=True, mxint8=True, device_group=[0, 1]) == package
    options = read_package(package).options
    assert (options.prefill_chunk, options.weights, options.kv) == (4, "mxfp6", "mxint8")
    with refused(ValueError, "older name"):
        model.compile(prompt_len=4, prefill_seq_len=8)
    with refused(ValueError, "num_devices=3"):
        model.compile(num_devices=3, device_group=[0, 1])
    with refused(Exception, "enable_qnn"):
        model.compile(enable_qnn=True)


def test_continuous_batching(tiny_llama, tokenizer, expected):
    with refused(TypeError, "full_batch_size"):
        QEFFAutoModelForCausalLM.from_pretrained(tiny_llama, continuous_batching=True).compile()
    with refused(ValueError, "continuous_batching=True"):
        QEFFAutoModelForCausalLM.from_pretrained(tiny_llama).compile(full_batch_size=2)
    assert QEFFAutoModelForCausalLM(tiny_model(), full_batch_size=2).continuous_batching
    model = QEFFAutoModelForCausalLM.from_pretrained(tiny_llama, full_batch_size=2, is_tlm=True)
    model.compile(num_speculative_tokens=2, **SMALL)
    assert_generated(model.generate(tokenizer, PROMPTS, generation_len=4), expected(PROMPTS, 4))


def test_generate_keeps_the_package_loaded(tiny_llama, tokenizer, expected, monkeypatch):
    model = QEFFAutoModelForCausalLM.from_pretrained(tiny_llama)
    with refused(TypeError, r"compile\(\) first"):
        model.generate(tokenizer, ["Hi"])
    model.compile(**SMALL)
    with refused(ValueError, "runtime"):
        model.generate(tokenizer, ["Hi"], runtime="GPU")
    assert_generated(model.generate(prompts=["Hi"], device_id=[0]), expected(["Hi"]))
    monkeypatch.setattr(type(get_target("cpu")), "open", None)
    assert_generated(model.generate(["Oh, no"], device_id=[0]), expected(["Oh, no"]))
    assert model.tokenizer.encode("Hi") == tokenizer.encode("Hi")


def test_a_model_in_memory_finds_its_own_tokenizer(tiny_llama, expected):
    model = QEFFAutoModelForCausalLM(reference_model(tiny_llama))
    model.compile(**SMALL)
    assert_generated(model.generate(prompts=["Hi"]), expected(["Hi"]))


def test_from_pretrained_keywords(tiny_gpt2, capsys):
    load = QEFFAutoModelForCausalLM.from_pretrained
    model = load(tiny_gpt2, num_hidden_layers=1, token="hush", torch_dtype="auto")
    assert model.num_layers == model.get_model_config["n_layer"] == model.model.config.n_layer == 1
    assert "torch_dtype" in capsys.readouterr().err
    for keyword in ("enable_qnn", "subfolder"):
        with refused(Exception, keyword):
            load(tiny_gpt2, **{keyword: True})
    with refused(ValueError, "did you mean layer_norm_epsilon"):
        load(tiny_gpt2, layer_norm_epsilom=1)
    with refused(TypeError, "num_speculative_tokens"):
        load(tiny_gpt2, is_tlm=True).compile()


@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
def test_one_layer_with_two_full_depth_adapters(tiny_llama, tokenizer, adapters, capsys):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = QEffAutoLoraModelForCausalLM.from_pretrained(tiny_llama, num_hidden_layers=1)
    assert [model.load_adapter(folder, name) for name, folder in adapters.items()] == [1, 2]
    model.compile()
    names = ["b", "base", "a"]
    info = model.generate(tokenizer, PROMPTS[:3], names, generation_len=4)
    assert capsys.readouterr().err.count("Leaving out") == 1
    assert "lora_ids" in QAICInferenceSession(model.qpc_path).input_names
    for name, prompt, got in zip(names, PROMPTS, info.generated_ids, strict=False):
        oracle = AutoModelForCausalLM.from_pretrained(tiny_llama, num_hidden_layers=1)
        oracle = oracle if name == "base" else PeftModel.from_pretrained(oracle, adapters[name])
        ids = tokenizer.encode(prompt) + got[0, :3].tolist()
        assert model_logits(oracle, ids)[-4:].argmax(-1).tolist() == got[0, :4].tolist()


def test_loading_and_unloading(tiny_llama, adapters, capsys):
    model = QEffAutoLoraModelForCausalLM.from_pretrained(tiny_llama)
    with refused(ValueError, "load_adapter"):
        model.export()
    with refused(NotImplementedError, "prompt_to_adapter_mapping"):
        model.set_adapter("a")
    model.download_adapter(adapters["b"], "b")
    assert (list(model.adapter_weights), model.active_adapter_to_id) == (["b"], {})
    assert model.adapter_configs["b"].r == 6 and model.unload_adapter("b") is False
    model.download_adapter(adapters["a"], "b")
    assert "downloaded already" in capsys.readouterr().err
    assert (model.load_adapter(adapters["a"], "a"), model.load_adapter("not fetched", "b")) == (
        1,
        2,
    )
    assert "downloaded already" in capsys.readouterr().err
    assert model.load_adapter(adapters["b"], "a") == 1
    assert "active already" in capsys.readouterr().err
    assert model.lora_rank == 6
    assert model.target_modules_for_all_adapters == {"q_proj", "v_proj", "up_proj"}

    both = model.model_hash
    model.compile(**SMALL)
    assert model.unload_adapter("a") is True and model.onnx_path is model.qpc_path is None
    assert (model.active_adapter_to_id, list(model.adapter_configs)) == ({"b": 1}, ["b"])
    alone = model.model_hash
    model.compile(**SMALL)
    assert model.load_adapter(adapters["a"], "a") == 2 and model.onnx_path is model.qpc_path is None
    assert len({both, alone, model.model_hash}) == 3


@pytest.mark.parametrize("as_numpy", [False, True])
def test_an_adapter_from_memory(tiny_llama, tokenizer, expected, adapters, as_numpy):
    from peft import get_peft_model_state_dict

    trained = random_peft_model(tiny_llama, seed=1, target_modules=["q_proj", "v_proj"])
    weights = {
        k: v.numpy() if as_numpy else v for k, v in get_peft_model_state_dict(trained).items()
    }
    model = QEffAutoLoraModelForCausalLM.from_pretrained(tiny_llama, continuous_batching=True)
    model.load_adapter("nobody/has-this", "a", weights, trained.peft_config["default"])
    for values in weights.values():
        values *= 0
    model.compile(full_batch_size=2, **SMALL)
    wanted = [expected_ids(tiny_llama, tokenizer, "Hi", 5, adapters["a"]), *expected(["Hi"], 5)]
    assert wanted[0] != wanted[1]
    assert_generated(model.generate(tokenizer, ["Hi"] * 2, ["a", "base"], generation_len=5), wanted)
    assert_generated(model.generate(tokenizer, ["Hi"], generation_len=5), wanted[1:])
    with refused(RuntimeError, "2 prompts came with 1"):
        model.generate(tokenizer, ["Hi"] * 2, ["a"])
    with refused(ValueError, "unknown adapter 'z'"):
        model.generate(tokenizer, ["Hi"], ["z"])


def test_finite_adapters_gives_the_mixed_batch_class(adapters):
    model = QEffAutoPeftModelForCausalLM.from_pretrained(adapters["a"], "x", True, True)
    assert type(model) is QEffAutoLoraModelForCausalLM
    assert model.active_adapter_to_id == {"x": 1} and model.continuous_batching


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_one_active_adapter(tiny_llama, tokenizer, adapters, capsys, target):
    def wanted(name):
        return [
            reference_greedy(tiny_llama, tokenizer.encode(p), 5, adapters[name]) for p in prompts
        ]

    prompts = PROMPTS[:2]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    model = QEffAutoPeftModelForCausalLM.from_pretrained(adapters["a"])
    with refused(TypeError, "compile"):
        model.generate(**inputs, max_new_tokens=5)
    model.compile(batch_size=2, target=target, **SMALL)
    model.load_adapter(adapters["b"], "b")
    assert model.active_adapter == "default"
    ids = model.generate(**inputs, max_new_tokens=5)
    assert ids.dtype == np.int64 and ids.tolist() == wanted("a") != wanted("b")
    capsys.readouterr()
    for name, folder in (("b", "b"), ("default", "a"), ("b", "b")):
        model.set_adapter(name)
        assert model.generate(**inputs, max_new_tokens=5).tolist() == wanted(folder)
    assert capsys.readouterr().err.count("compiling for") == (0 if target == "cpu" else 1)
    with refused(ValueError, "unknown adapter 'z'"):
        model.set_adapter("z")


def test_the_files_of_a_peft_model_follow_its_active_adapter(
    tiny_llama, tokenizer, adapters, tmp_path
):
    def answer(package):
        info = QEfficient.cloud_ai_100_exec_kv(tokenizer, package, "Hi", generation_len=5)
        return info.generated_ids[0][0, :5].tolist()

    ids = tokenizer.encode("Hi")
    a, b, base = (reference_greedy(tiny_llama, ids, 5, x) for x in (*adapters.values(), None))
    assert a != b != base != a
    model = QEffAutoPeftModelForCausalLM.from_pretrained(adapters["a"])
    model.load_adapter(adapters["b"], "b")
    package = model.compile(**SMALL)
    assert answer(package) == a
    model.set_adapter("b")
    assert answer(package) == b
    assert answer(QEfficient.compile(model.onnx_path, tmp_path, 1, mxfp6=False)) == b
    runner = ApiRunner(1, tokenizer, model.config, "Hi", 8, 13, None)
    assert runner.run_kv_model_on_ort(model.onnx_path).tolist() == [b]
    assert runner.run_kv_model_on_cloud_ai_100(package).tolist() == [b]
    generator = TextGeneration(tokenizer, package)
    generator.run_prefill("Hi", 5)
    generator.run_decode(generator.prepare_decode_inputs(), 5)
    assert generator.generated_ids[0, :5].tolist() == b
    streamed = "".join(piece for (piece,) in generator.generate_stream_tokens("Hi", 5))
    assert streamed == generator.generate("Hi", 5).generated_texts[0][0]

    with model.disable_adapter():
        assert answer(package) == model.generate([ids], max_new_tokens=5)[0].tolist() == base
    assert model.active_adapter == "b"
    model.disable_adapter()
    model.load_adapter(tiny_adapter(tiny_llama, tmp_path / "c", seed=3), "c")
    assert answer(package) == base
    model.set_adapter("c")
    with refused(ValueError, "'c' was loaded after"):
        answer(package)


def test_the_config_and_its_record(tiny_llama):
    model = QEfficient.QEFFCommonLoader.from_pretrained(
        "unused", local_model_dir=tiny_llama, full_batch_size=2
    )
    assert type(model) is QEFFAutoModelForCausalLM and model.continuous_batching
    assert model.config.model_type == "llama" and model.model.config is model.config
    package = model.compile(full_batch_size=2, **SMALL)
    record = json.loads((package.parent / "qconfig.json").read_text())
    assert record["huggingface_config"] == json.loads((tiny_llama / "config.json").read_text())
    assert record["qpc_config"].keys() == {"QEff_config", "compiler_config", "aic_sdk_config"}
    next(model.model.parameters()).data.mul_(2)
    with refused(NotImplementedError, "weights of .model were changed"):
        model.export()


def test_the_common_loaders_refusals(tmp_path):
    with refused(OSError, "from_pretrained"):
        QEfficient.QEFFCommonLoader()
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with refused(KeyError, "use QEFFAutoModel"):
        QEfficient.QEFFCommonLoader.from_pretrained(tmp_path)


def test_the_streamer_the_module_and_a_full_context(tiny_llama, tokenizer, adapters, capsys):
    import torch
    from transformers import TextStreamer

    model, ids = QEffAutoPeftModelForCausalLM.from_pretrained(adapters["a"]), tokenizer.encode("Hi")
    wanted = reference_logits(tiny_llama, ids, adapters["a"])[-1:]
    assert_logits_match(model.model(input_ids=torch.tensor([ids])).logits[0], wanted)
    model.compile(ctx_len=8, num_cores=1)
    streamer = TextStreamer(tokenizer, skip_prompt=True)
    tokens = model.generate(input_ids=np.array([ids]), max_new_tokens=7, streamer=streamer)
    greedy = reference_greedy(tiny_llama, ids, 5, adapters["a"])
    assert tokens.tolist() == [[*greedy, PAD, PAD]]
    assert capsys.readouterr().out == tokenizer.decode(greedy) + "\n"


def test_an_adapter_of_a_multimodal_model(tmp_path):
    base = tiny_multimodal(tmp_path / "base", "gemma3")
    adapter = tiny_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    model, ids = QEffAutoPeftModelForCausalLM.from_pretrained(adapter), [5, 81, 200, 17]
    model.compile(**SMALL)
    wanted = reference_greedy(base, ids, 5, adapter)
    assert wanted != reference_greedy(base, ids, 5)
    assert model.generate([ids], max_new_tokens=5, eos_token_id=[]).tolist() == [wanted]


@pytest.mark.parametrize(
    "save",
    [lambda to: tiny_multimodal(to, "qwen3_5"), lambda to: tiny_checkpoint(to, "nemotron_h")],
)
def test_num_layers_counts_those_without_kv_too(tmp_path, save):
    from transformers import AutoConfig

    wanted = AutoConfig.from_pretrained(save(tmp_path)).get_text_config().num_hidden_layers
    model = QEFFAutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.num_layers == model.model.config.get_text_config().num_hidden_layers == wanted


def test_an_embedder_is_not_a_causal_model(tmp_path):
    with refused(TypeError, "QEFFAutoModel"):
        QEFFAutoModelForCausalLM.from_pretrained(tiny_checkpoint(tmp_path), pooling="mean")
