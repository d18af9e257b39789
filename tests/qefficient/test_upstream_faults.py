"""Faults of the original library that this one must not share."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import QEfficient
from QEfficient import QEFFAutoModelForCausalLM, cloud_ai_100_exec_kv
from QEfficient.generation._exec_info import measure
from QEfficient.generation.text_generation_inference import TextGeneration, latency_stats_bertstyle
from QEfficient.peft.lora import QEffAutoLoraModelForCausalLM
from QEfficient.utils.run_utils import ApiRunner
from qiln import Result, Timings
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import EOS, PAD, tiny_checkpoint, tiny_config
from tests.support.oracle import reference_greedy
from tests.support.qefficient import (
    CHUNK,
    CONTEXT,
    PROMPTS,
    assert_generated,
    expected_ids,
    refused,
)

each_target = pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
each_batching = pytest.mark.parametrize("batching", [{"batch_size": 2}, {"full_batch_size": 2}])


def edited_copy(folder, copy, file, **settings):
    shutil.copytree(folder, copy)
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | settings))
    return copy


@each_target
def test_refilling_a_slot_disturbs_no_other_prompt(qpc, tokenizer, expected, target):
    prompts = [PROMPTS[2], PROMPTS[1], PROMPTS[2], *PROMPTS]  # slot 0 is the first to end
    info = cloud_ai_100_exec_kv(tokenizer, qpc(full_batch_size=2, target=target), prompts)
    assert_generated(info, expected(prompts))


@each_target
@each_batching
@pytest.mark.parametrize("count", [1, 5])
def test_one_result_per_prompt(qpc, tokenizer, expected, target, batching, count):
    path = qpc(target=target, **batching)
    info = cloud_ai_100_exec_kv(tokenizer, path, PROMPTS[:count], generation_len=4)
    assert_generated(info, expected(PROMPTS[:count], 4))


@each_target
def test_a_short_row_beside_one_of_several_chunks(qpc, tokenizer, expected, target):
    prompts = PROMPTS[1:3]
    assert [len(tokenizer.encode(prompt)) // CHUNK for prompt in prompts] == [0, 2]
    path = qpc(target=target, batch_size=2)
    assert_generated(cloud_ai_100_exec_kv(tokenizer, path, prompts), expected(prompts))


@each_batching
@pytest.mark.parametrize("generation_len", [None, 1000])
def test_each_prompt_fills_its_own_context(qpc, tokenizer, expected, batching, generation_len):
    prompts = [PROMPTS[2], PROMPTS[1]]
    wanted = expected(prompts)
    assert [len(tokenizer.encode(p) + w) for p, w in zip(prompts, wanted, strict=True)] == [32, 32]
    info = cloud_ai_100_exec_kv(tokenizer, qpc(**batching), prompts, generation_len=generation_len)
    assert_generated(info, wanted)


def test_every_stop_id_ends_its_row_even_as_the_first_token(
    tiny_llama, tokenizer, expected, tmp_path
):
    free = expected(PROMPTS[:3], 8)
    stops = [free[0][0], free[1][2]]
    folder = edited_copy(tiny_llama, tmp_path / "m", "generation_config.json", eos_token_id=stops)
    _, onnx = QEfficient.export(str(folder))
    path = QEfficient.compile(onnx, tmp_path, 1, batch_size=3, ctx_len=CONTEXT, mxfp6=False)
    wanted = [expected_ids(tiny_llama, tokenizer, p, 8, stops=[EOS, *stops]) for p in PROMPTS[:3]]
    assert [len(ids) for ids in wanted] == [1, 3, 8]
    info = cloud_ai_100_exec_kv(tokenizer, path, PROMPTS[:3], generation_len=8)
    assert_generated(info, wanted)
    assert info.generated_texts[0][0] == ""
    by_hand = TextGeneration(tokenizer, path)
    by_hand.run_prefill(PROMPTS[:3], 8)
    by_hand.run_decode(by_hand.prepare_decode_inputs(), 8)
    assert_generated(by_hand, wanted)


def test_the_number_of_slots_is_read_from_the_package(qpc, tokenizer):
    path = qpc(full_batch_size=2)
    assert TextGeneration(tokenizer, path).full_batch_size == 2
    with refused(ValueError, "full_batch_size=3.*compiled with 2"):
        cloud_ai_100_exec_kv(tokenizer, path, "Hi", full_batch_size=3)


def test_streams_hold_every_token(qpc, tokenizer, capsys):
    generator = TextGeneration(tokenizer, qpc(full_batch_size=2))
    texts = generator.generate(PROMPTS, 7).generated_texts
    pairs = zip(PROMPTS, texts, strict=True)
    assert capsys.readouterr().out == "".join(
        f"\nPrompt : {p}\nCompletion :{t}\n" for p, t in pairs
    )
    steps = list(generator.generate_stream_tokens(PROMPTS, 7))
    assert len(steps) == 7
    assert ["".join(pieces) for pieces in zip(*steps, strict=True)] == texts


def test_time_covers_the_call_and_generated_pad_ids_count():
    def result(ids, stop, *times):
        return Result("", ids, "stop", stop, 1, 0, Timings(*times, decode_rate=0))

    results = [result([PAD, PAD, 5], EOS, 0, 1, 3), result([PAD, 7, 7, 7], None, 3, 6, 10)]
    assert measure(results, 10.5) == (2, 1, 0.8, 10.5)


@pytest.mark.parametrize("batching", [{}, {"full_batch_size": 2}])
def test_io_dumps_hold_the_chunk_that_ran_and_only_this_call(
    qpc, tokenizer, expected, tmp_path, batching
):
    for prompt in ("Hi", PROMPTS[2]):
        info = cloud_ai_100_exec_kv(
            tokenizer, qpc(**batching), [prompt, "Oh"], generation_len=3, write_io_dir=tmp_path
        )
    prefill, decode = (
        {
            entry["map-to"]: np.fromfile(
                tmp_path / entry["path"], "int64" if entry["elem-size"] == 8 else "float32"
            ).reshape(entry["dims"])
            for entry in run
        }
        for run in json.loads((tmp_path / "aic_batch_io.json").read_text())["IO-files"]
    )
    ids, wanted = tokenizer.encode(prompt), expected([prompt, "Oh"], 3)
    padding = -len(ids) % CHUNK
    assert prefill["input_ids"].tolist() == [(ids + [PAD] * padding)[-CHUNK:]]
    assert prefill["position_ids"].tolist() == [[*range(len(ids)), *[-1] * padding][-CHUNK:]]
    assert prefill["logits"].argmax() == decode["input_ids"][0, 0] == wanted[0][0]
    assert decode["logits"][0].argmax() == wanted[0][1]
    assert_generated(info, wanted)


@pytest.mark.parametrize("slots", [None, 4])
def test_the_input_handler_takes_unequal_prompts(tiny_llama, tokenizer, slots):
    prompts = PROMPTS[:2]
    runner = ApiRunner(1 if slots else 2, tokenizer, tiny_config(), prompts, 12, 18, slots)
    inputs = runner.input_handler.prepare_ort_inputs()
    assert inputs["position_ids"][1].tolist() == [0, 1, 2] + [-1] * 9
    assert ("batch_index" in inputs) == bool(slots)
    _, onnx = QEfficient.export(str(tiny_llama), full_batch_size=slots)
    wanted = [reference_greedy(tiny_llama, tokenizer.encode(prompt), 6) for prompt in prompts]
    assert runner.run_kv_model_on_ort(onnx).tolist() == wanted


@each_target
def test_the_cacheless_loop_when_pad_equals_eos(
    qpc, tiny_llama, tokenizer, tmp_path, capsys, target
):
    folder = edited_copy(tiny_llama, tmp_path / "m", "tokenizer_config.json", pad_token="</s>")
    latency_stats_bertstyle(str(folder), qpc(kv=False, prompt_len=16, target=target), 16, "Hi")
    wanted = tokenizer.decode(reference_greedy(tiny_llama, tokenizer.encode("Hi"), 13))
    text, _, speed = capsys.readouterr().out.removesuffix("\n").rpartition("\n")
    assert text == "Hi" + wanted
    assert float(speed.removesuffix(" tok/s")) > 0


def test_cache_keys_cover_weights_and_options(tmp_path):
    models = [
        QEFFAutoModelForCausalLM.from_pretrained(tiny_checkpoint(tmp_path / str(s) / "m", seed=s))
        for s in (0, 1)
    ]
    assert models[0].model_hash != models[1].model_hash
    variants = [{}, {"mxfp6": True}, {"mxint8": True}, {"mos": 1}, {"ctx_len": 64}, {"x_y": 1}]
    paths = {models[0].compile(num_cores=1, **variant) for variant in variants}
    assert len(paths | {models[1].compile(num_cores=1)}) == len(variants) + 1


def test_export_deletes_nothing(tiny_llama, tiny_gpt2, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    folder, onnx = QEfficient.export(str(tiny_llama), onnx_dir_path=tmp_path)
    package = QEfficient.compile(onnx, folder, 1)
    before = Path(onnx).stat().st_mtime_ns
    assert QEfficient.export(str(tiny_llama), onnx_dir_path=tmp_path) == (folder, onnx)
    assert Path(onnx).stat().st_mtime_ns == before
    QEfficient.export(str(tiny_gpt2), onnx_dir_path=tmp_path)
    assert (tmp_path / "thesis.txt").read_text() == "years of work"
    assert cloud_ai_100_exec_kv(None, package, "Hi", generation_len=1).generated_texts


@each_target
def test_later_batches_get_their_own_adapters(tiny_llama, tokenizer, tmp_path, target):
    adapters = {name: tiny_adapter(tiny_llama, tmp_path / name, seed=ord(name)) for name in "ab"}
    model = QEffAutoLoraModelForCausalLM.from_pretrained(tiny_llama)
    for name, folder in adapters.items():
        model.load_adapter(folder, name)
    model.compile(batch_size=2, ctx_len=CONTEXT, num_cores=1, target=target)
    names = ["a", "base", "b", "a", "base"]
    wanted = [expected_ids(tiny_llama, tokenizer, "Hi", 5, adapters.get(name)) for name in names]
    assert len(set(map(tuple, wanted))) == 3
    assert_generated(model.generate(tokenizer, ["Hi"] * 5, names, generation_len=5), wanted)


def test_a_rejected_adapter_leaves_its_name_free(tiny_llama, tiny_gpt2, tmp_path):
    model = QEffAutoLoraModelForCausalLM.from_pretrained(tiny_llama)
    good = tiny_adapter(tiny_llama, tmp_path / "good")
    with refused(ValueError, "this model lacks"):
        model.load_adapter(tiny_adapter(tiny_gpt2, tmp_path / "bad"), "a")
    with refused(ValueError, "'base'"):
        model.load_adapter(good, "base")
    assert model.adapter_weights == model.adapter_configs == model.active_adapter_to_id == {}
    assert model.load_adapter(good, "a") == 1
