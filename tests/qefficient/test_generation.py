"""`cloud_ai_100_exec_kv` and `TextGeneration`."""

import json
import re
import shutil
import time

import numpy as np
import pytest

import QEfficient
from QEfficient import cloud_ai_100_exec_kv
from QEfficient.generation import text_generation_inference as generation
from QEfficient.generation.cloud_infer import QAICInferenceSession
from QEfficient.generation.text_generation_inference import CloudAI100ExecInfo, TextGeneration
from qiln.targets import get_target
from tests.support.checkpoints import PAD
from tests.support.qefficient import CHUNK, CONTEXT, PROMPTS, assert_generated, refused

BATCHINGS = [{}, {"batch_size": 2}, {"full_batch_size": 2}]


def test_plain_batches_are_nested(qpc, tokenizer, expected):
    info = cloud_ai_100_exec_kv(tokenizer, qpc(batch_size=2), PROMPTS, generation_len=6)
    texts = tokenizer.batch_decode(expected(PROMPTS, 6), skip_special_tokens=True)
    texts = [text.rstrip("\ufffd") for text in texts]
    assert info.batch_size == 2
    assert [len(batch) for batch in info.generated_texts] == [2, 2, 1]
    assert [t.rstrip("\ufffd") for batch in info.generated_texts for t in batch] == texts
    assert [ids.shape for ids in info.generated_ids] == [(2, CONTEXT), (2, CONTEXT), (1, CONTEXT)]


def test_continuous_batches_are_flat(qpc, tokenizer):
    path = qpc(full_batch_size=2)
    info = cloud_ai_100_exec_kv(tokenizer, path, PROMPTS, generation_len=3, full_batch_size=2)
    assert info.batch_size == 1
    assert [type(text) for text in info.generated_texts] == [str] * 5
    assert info.generated_ids.shape == (5, CONTEXT)


def test_the_figures_and_their_four_lines():
    info = CloudAI100ExecInfo(4, [], [], 0.5, 10, 2.126, 3)
    assert repr(info).splitlines() == [
        "Average Prefill time a.k.a TTFT is= 0.50",
        "Decode token/sec is= 40.00",
        "Total token/sec is= 8.50",
        "Total (E2E) inference time is= 3.00",
    ]
    assert info.perf_metrics._asdict() == {
        "prefill_time": 0.5,
        "decode_perf": 10,
        "total_perf": 2.126,
        "total_time": 3,
    }


def test_what_is_printed(qpc, tokenizer, capsys):
    info = cloud_ai_100_exec_kv(tokenizer, qpc(), "Hi", generation_len=4, stream=False)
    quiet = capsys.readouterr().out
    assert re.fullmatch(rf"\n=+ Performance Stats =+\n{re.escape(repr(info))}\n=+\n", quiet)
    info = cloud_ai_100_exec_kv(
        tokenizer, qpc(), "Hi", None, None, 4, stream=False, automation=True
    )
    assert capsys.readouterr().out == f"input= ['Hi']\noutput= {info.generated_texts}\n{info}\n"


def test_debug_logs(qpc, tokenizer, capsys):
    cloud_ai_100_exec_kv(tokenizer, qpc(), "Hi", generation_len=1)
    assert "is open with" not in capsys.readouterr().err
    cloud_ai_100_exec_kv(tokenizer, qpc(), "Hi", generation_len=1, enable_debug_logs=True)
    assert "is open with" in capsys.readouterr().err


def test_prompt_arguments(qpc, tokenizer, expected, tmp_path, capsys):
    with refused(ValueError, "--prompt or --prompts_txt_file_path"):
        cloud_ai_100_exec_kv(tokenizer, qpc())
    (tmp_path / "p.txt").write_text("Hi\nOh, no\n")
    info = cloud_ai_100_exec_kv(tokenizer, qpc(), "unused", tmp_path / "p.txt", generation_len=2)
    assert_generated(info, expected(["Hi", "Oh, no"], 2))
    assert "the file is used" in capsys.readouterr().err
    assert cloud_ai_100_exec_kv(tokenizer, qpc(), []).generated_texts == []
    with refused(ValueError, f"{CONTEXT + 1} tokens.*{CONTEXT}"):
        cloud_ai_100_exec_kv(tokenizer, qpc(), "x" * CONTEXT)


def test_generation_len(qpc, tokenizer, expected):
    info = cloud_ai_100_exec_kv(tokenizer, qpc(), "Hi", generation_len=False)
    assert_generated(info, expected(["Hi"]))
    for length in (0, -3, 2.5):
        with refused(ValueError, "generation_len"):
            cloud_ai_100_exec_kv(tokenizer, qpc(), "Hi", generation_len=length)


def test_the_given_tokenizer_is_used_even_when_it_changes(qpc, tokenizer, expected):
    session, wanted = QAICInferenceSession(qpc()), expected(["Hi"], 6)
    info = cloud_ai_100_exec_kv(tokenizer, qpc(), "Hi", generation_len=6, session=session)
    assert_generated(info, wanted)
    tokenizer.eos_token_id = wanted[0][2]
    info = cloud_ai_100_exec_kv(tokenizer, qpc(), "Hi", generation_len=6, session=session)
    assert_generated(info, [wanted[0][:3]])


def test_a_session_loads_nothing_again(qpc, tokenizer, expected, monkeypatch):
    path, other = qpc(), qpc(batch_size=2)
    session = QAICInferenceSession(path)
    cloud_ai_100_exec_kv(tokenizer, path, "Oh", generation_len=1, session=session)
    monkeypatch.setattr(type(get_target("cpu")), "open", None)
    monkeypatch.setattr("qiln.LLM.from_runner", None)
    for prompt in PROMPTS[:2]:
        info = cloud_ai_100_exec_kv(tokenizer, path, prompt, generation_len=4, session=session)
        assert_generated(info, expected([prompt], 4))
    with refused(ValueError, "another package"):
        cloud_ai_100_exec_kv(tokenizer, other, "Hi", session=session)
    session.deactivate()
    with refused(Exception, "not active"):
        cloud_ai_100_exec_kv(tokenizer, path, "Hi", session=session)


def test_two_generators_can_share_a_session(qpc, tokenizer, expected):
    first = TextGeneration(tokenizer, qpc())
    second = TextGeneration(None, qpc(), session=first.session)
    for generator in (first, second, first):
        assert_generated(generator.generate("Hi", 3), expected(["Hi"], 3))


def test_a_session_is_refused_once_its_folder_is_compiled_again(tiny_llama, tokenizer, tmp_path):
    _, onnx = QEfficient.export(str(tiny_llama))
    session = QAICInferenceSession(QEfficient.compile(onnx, tmp_path, 1, ctx_len=32))
    with refused(ValueError, "another package"):
        path = QEfficient.compile(onnx, tmp_path, 1, ctx_len=64)
        cloud_ai_100_exec_kv(tokenizer, path, "Hi", session=session)


@pytest.mark.parametrize("batching", BATCHINGS)
def test_a_speculative_target_model_gives_the_same_text(qpc, tokenizer, expected, batching):
    path = qpc(num_speculative_tokens=3, **batching)
    assert_generated(cloud_ai_100_exec_kv(tokenizer, path, PROMPTS, is_tlm=True), expected(PROMPTS))
    with refused(ValueError, "is_tlm=False.*num_speculative_tokens=3"):
        cloud_ai_100_exec_kv(tokenizer, path, "Hi")
    with refused(ValueError, "is_tlm=True"):
        cloud_ai_100_exec_kv(tokenizer, qpc(**batching), "Hi", is_tlm=True)


def test_a_speculative_target_model_really_drafts(qpc, tokenizer):
    session = QAICInferenceSession(path := qpc(num_speculative_tokens=3))
    prompts = [text * 6 for text in ("abc", "xy", "Hi! ")]
    cloud_ai_100_exec_kv(tokenizer, path, prompts, is_tlm=True, session=session)
    assert session.loaded.llm(tokenizer).stats().drafted_tokens > 0


def test_too_many_drafts_are_refused(qpc):
    with refused(ValueError, "0 to 64, not 65"):
        qpc(num_speculative_tokens=65)


def test_adapter_ids_that_the_package_lacks(qpc, tokenizer):
    for lora_id in (1, -1):
        with refused(ValueError, f"no adapter id {lora_id}"):
            cloud_ai_100_exec_kv(tokenizer, qpc(), "Hi", prompt_to_lora_id_mapping=[lora_id])


def test_text_generation_attributes_and_whole_calls(qpc, tokenizer, expected, capsys):
    path = qpc(batch_size=2)
    generator = TextGeneration(tokenizer, path, "Hi", None, CONTEXT, 3, [0], False, False)
    assert (generator.vocab_size, generator.batch_size, generator.prefill_seq_len) == (
        300,
        2,
        CHUNK,
    )
    assert (generator.prompt, generator.qpc_path, generator.device_id) == ("Hi", path, [0])
    assert isinstance(generator.session, QAICInferenceSession)
    assert_generated(generator.cloud_ai_100_exec_kv_helper(PROMPTS), expected(PROMPTS, 3))
    assert capsys.readouterr().out == ""
    assert_generated(generator.generate(PROMPTS[:1], 5), expected(PROMPTS[:1], 5))
    assert_generated(generator, expected(PROMPTS[:1], 5))
    with refused(ValueError, f"ctx_len=64.*{CONTEXT}"):
        TextGeneration(tokenizer, path, ctx_len=64)


def test_set_tokenizer_params(qpc, tokenizer):
    generator = TextGeneration(tokenizer, qpc())
    tokenizer.pad_token, tokenizer.padding_side = None, "left"
    generator.set_tokenizer_params()
    assert (tokenizer.pad_token_id, tokenizer.padding_side) == (tokenizer.eos_token_id, "right")
    assert generator.generate("Hi", 1).generated_ids[0][0, -1] == tokenizer.eos_token_id


def test_calculate_latency(qpc, tokenizer):
    figures = TextGeneration(tokenizer, qpc()).calculate_latency(20, 11, 10, 15, 2)
    assert figures == (3, 10, 4, 5)


@pytest.mark.parametrize("settings", [{}, {"target": "onnxruntime"}, {"num_speculative_tokens": 7}])
def test_stepping_a_plain_batch_by_hand(qpc, tokenizer, expected, settings):
    is_tlm, prompts = "num_speculative_tokens" in settings, PROMPTS[1:3]
    generator = TextGeneration(tokenizer, qpc(batch_size=3, **settings), is_tlm=is_tlm)
    outputs, positions, budget = generator.run_prefill(prompts, None, prefill_logit_bs=3)
    lengths, wanted = [len(tokenizer.encode(p)) for p in prompts], expected(prompts)
    assert outputs["logits"][:2].argmax(2).tolist() == [ids[:1] for ids in wanted]
    assert positions.tolist() == [[length] for length in lengths]
    assert budget == CONTEXT - min(lengths)
    steps = generator.run_decode(generator.prepare_decode_inputs(), budget)
    assert steps == max(map(len, wanted)) - 1
    assert_generated(generator, [*wanted, []])


def test_stepping_slots_by_hand(qpc, tokenizer, expected):
    generator = TextGeneration(tokenizer, qpc(full_batch_size=2))
    for slot in (1, 0):
        generator.run_prefill(PROMPTS[slot], 5, decode_batch_id=np.array([[slot]]))
    inputs = generator.prepare_decode_inputs()
    assert inputs["batch_index"].tolist() == [[0], [1]]
    second = generator.session.run(inputs)["logits"].argmax(2)
    assert second.tolist() == [ids[1:] for ids in expected(PROMPTS[:2], 2)]
    assert generator.run_decode(inputs, 5) == 4
    assert_generated(generator, expected(PROMPTS[:2], 5))
    with refused(ValueError, "decode_batch_id"):
        generator.run_prefill("Hi", 5, decode_batch_id=2)


def test_stepping_on_a_broken_cache_fails_loudly(qpc, tokenizer):
    generator = TextGeneration(tokenizer, qpc())
    generator.run_prefill("Hi", 5)
    inputs = generator.prepare_decode_inputs()
    generator.session.run({**inputs, "past_value.0": np.full((1, 2, CONTEXT, 16), np.nan)})
    with refused(Exception, "NaN"):
        generator.run_decode(inputs, 5)


def test_get_compilation_dims(qpc, tmp_path):
    assert generation.get_compilation_dims(qpc(batch_size=2)) == (2, CONTEXT)
    assert generation.get_compilation_dims(qpc(full_batch_size=2)) == (1, CONTEXT)
    with refused(FileNotFoundError, "specializations.json"):
        generation.get_compilation_dims(tmp_path / "qpcs")
    symbols = {"batch_size": "3", "seq_len": "8", "ctx_len": "64"}
    for entry in (symbols, {"name": "Prefill", "symbols": symbols}):
        (tmp_path / "specializations.json").write_text(json.dumps({"specializations": [entry]}))
        assert generation.get_compilation_dims(tmp_path / "qpcs") == (3, 64)


def test_a_package_can_be_moved_alone(qpc, tokenizer, expected, tmp_path):
    moved = shutil.copytree(qpc(num_speculative_tokens=3), tmp_path / "moved")
    info = cloud_ai_100_exec_kv(tokenizer, moved, "Hi", generation_len=3, is_tlm=True)
    assert_generated(info, expected(["Hi"], 3))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_prompts_files_as_people_save_them(tmp_path, encoding):
    path = tmp_path / "prompts.txt"
    path.write_bytes("  Où est | ça \r\n\r\nb\u2028c\rd".encode(encoding))
    assert generation.read_prompts_txt_file(path) == ["Où est | ça", "b\u2028c", "d"]
    assert generation.get_input_prompts("a|b", None) == ["a|b"]
    with refused(FileNotFoundError, "absent"):
        generation.read_prompts_txt_file(tmp_path / "absent")


def test_a_prompts_file_in_a_code_page_or_with_a_bad_byte(tmp_path):
    (tmp_path / "prompts.txt").write_bytes("ok\nça".encode("cp1252"))
    assert generation.read_prompts_txt_file(tmp_path / "prompts.txt") == ["ok", "ça"]
    (tmp_path / "prompts.txt").write_bytes("où ça\n".encode() + b"\xff")
    with refused(ValueError, "line 2: not UTF-8 text; save it as UTF-8$"):
        generation.read_prompts_txt_file(tmp_path / "prompts.txt")


def test_fix_prompts():
    assert generation.fix_prompts(["a", "b"], 5) == list("ababa")
    assert generation.fix_prompts(list("abc"), 2) == list("abca")
    assert generation.fix_prompts(list("ab"), 1, 3) == list("aba")
    assert generation.fix_prompts(list("abcd"), 1, 3) == list("abcd")


def test_write_io_files(tmp_path):
    ids, state = np.arange(6).reshape(2, 3).T, np.ones((1, 2), np.float16)
    arguments = ({"input_ids": ids}, {"k_RetainedState": state}, tmp_path)

    def runs():
        return json.loads((tmp_path / "io.json").read_text())["IO-files"]

    generation.write_io_files(*arguments, "one", "io")
    generation.write_io_files(*arguments, "two", "io", include_dims=True)
    assert runs()[0] == [
        {"path": "one/input_ids.raw", "io-direction": "in", "elem-size": 8, "map-to": "input_ids"},
        {
            "path": "one/k_RetainedState.raw",
            "io-direction": "out",
            "elem-size": 2,
            "map-to": "k_RetainedState",
            "dims": [1, 2],
        },
    ]
    assert runs()[1][0]["dims"] == [3, 2]
    assert np.fromfile(tmp_path / "two/input_ids.raw", np.int64).tolist() == [0, 3, 1, 4, 2, 5]
    generation.write_io_files(*arguments, "three", "io", reset=True)
    assert len(runs()) == 1
    with refused(ValueError, "file's name"):
        generation.write_io_files({"../x": ids}, {}, tmp_path, "four", "io")


def test_idle_rows_hold_the_pad_id(qpc, tokenizer):
    generator = TextGeneration(tokenizer, qpc(batch_size=2))
    generator.run_prefill("Hi", 2)
    inputs = generator.prepare_decode_inputs()
    assert (inputs["input_ids"][1, 0], inputs["position_ids"][1, 0]) == (PAD, -1)


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_stepping_by_hand_waits_for_a_paused_stream(qpc, tokenizer, expected, monkeypatch, target):
    generator = TextGeneration(tokenizer, qpc(target=target))
    whole = generator.generate(PROMPTS[:1], stream=False).generated_texts[0][0]
    runner = generator.session.loaded.llm(tokenizer).runner
    step = runner.step
    monkeypatch.setattr(runner, "step", lambda chunks: time.sleep(0.005) or step(chunks))
    stream = generator.generate_stream_tokens(PROMPTS[:1])
    first = next(stream)
    generator.run_prefill(PROMPTS[2], 6)
    generator.run_decode(generator.prepare_decode_inputs(), 6)
    assert_generated(generator, expected(PROMPTS[2:3], 6))
    assert "".join(text for (text,) in [first, *stream]) == whole


def test_a_file_without_prompts_is_refused(qpc, tokenizer, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n \n")
    with refused(ValueError, "holds no prompt"):
        cloud_ai_100_exec_kv(tokenizer, qpc(), prompts_txt_file_path=tmp_path / "prompts.txt")


def test_decoding_by_hand_again_continues_each_slot(qpc, tokenizer, expected):
    generator = TextGeneration(tokenizer, qpc(full_batch_size=2))
    for slot in (0, 1):
        generator.run_prefill(PROMPTS[slot], 4, decode_batch_id=slot)
    assert generator.run_decode(generator.prepare_decode_inputs(), 4) == 3
    generator.run_prefill(PROMPTS[2], 7, decode_batch_id=0)
    assert generator.run_decode(generator.prepare_decode_inputs(), 7) == 6
    assert_generated(generator, expected([PROMPTS[2], PROMPTS[1]], 7))
