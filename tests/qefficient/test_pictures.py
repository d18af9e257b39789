"""The image class and `infer`'s pictures, against transformers' `generate`."""

import functools
import shutil
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from QEfficient import (
    QEFFAutoModelForCausalLM,
    QEFFAutoModelForImageTextToText,
    QEFFCommonLoader,
    _pictures,
)
from QEfficient.cloud import infer
from QEfficient.generation.cloud_infer import QAICInferenceSession
from QEfficient.generation.text_generation_inference import TextGeneration
from QEfficient.utils.run_utils import ApiRunner
from qiln import LLM
from qiln.errors import RequestError
from tests.support.checkpoints import EOS, PAD
from tests.support.oracle import assert_logits_match, reference_greedy, reference_model
from tests.support.qaic import stand_in_sdk
from tests.support.qefficient import refused
from tests.vision.kits import asking, every_kit, picture, reference_inputs, seeing_checkpoint

WIDE, TALL = picture(150, 70), picture(60, 101)
MESSAGES = asking("Compare ", WIDE, " with ", TALL, ", and say which one is the brighter.")
SIZES = {"prefill_seq_len": 32, "ctx_len": 512, "num_cores": 1}
COUNT = 5


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(
        lambda family: seeing_checkpoint(tmp_path_factory.mktemp(family), family)
    )


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("idefics3")


@pytest.fixture(scope="module")
def compiled(folder):
    model = QEFFCommonLoader.from_pretrained(folder)
    model.compile(**SIZES)
    return model


@pytest.fixture
def served(tmp_path):
    """The address of a folder that holds tall.png."""
    TALL.save(tmp_path / "tall.png")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def reply(oracle, inputs):
    """Up to a stop token, with no placeholder, and filled up with the pad id."""
    greedy = {"do_sample": False, "suppress_tokens": [oracle.config.image_token_id]}
    ids = oracle.generate(**inputs, **greedy, max_new_tokens=COUNT, eos_token_id=EOS)
    ids = ids[0, inputs["input_ids"].shape[1] :].tolist()
    return ids + [PAD] * (COUNT - len(ids))


def reply_to(folder, *parts):
    return reply(reference_model(folder), reference_inputs(folder, asking(*parts)))


def answers(info):
    return info.generated_ids[:, :COUNT].tolist()


@pytest.mark.parametrize("family", every_kit())
def test_every_family(checkpoint, family):
    folder = checkpoint(family)
    inputs, oracle = reference_inputs(folder, MESSAGES), reference_model(folder)
    with torch.no_grad(), every_kit()[family].oracle():
        wanted, logits = reply(oracle, inputs), oracle(**inputs, use_cache=False).logits[0].numpy()
    loaded = AutoModelForImageTextToText.from_pretrained(folder)
    loaded.name_or_path = ""  # as if built in memory, with no processor to go by
    model = QEFFAutoModelForImageTextToText(loaded)
    package = model.compile(**SIZES)["lang_qpc_path"]
    info = model.generate(inputs, generation_len=COUNT)
    assert info.generated_ids.shape == (1, COUNT + 1) and answers(info) == [wanted]
    with LLM(package, kv="float32") as llm:  # a few greedy tokens would miss a small fault
        (prompt,) = _pictures.read_prompts(inputs, llm.info, llm.info.pictures.placeholder)
        assert_logits_match(llm.logits(prompt), logits)


@pytest.mark.parametrize(
    ("family", "target"), [("qwen3_vl", "onnxruntime"), ("gemma4", "torch"), ("gemma3", "qaic")]
)
def test_the_other_targets(checkpoint, family, target, tmp_path):
    folder = checkpoint(family)
    inputs = reference_inputs(folder, MESSAGES)
    model = QEFFAutoModelForImageTextToText.from_pretrained(folder, kv_offload=True)
    with stand_in_sdk(tmp_path):
        model.compile(**SIZES, target=target, height=28, width=28)  # too small, so it must grow
        info = model.generate(inputs=inputs, generation_len=COUNT)
    assert answers(info) == [reply(reference_model(folder), inputs)]


def test_a_padded_batch_and_a_streamer(folder, compiled):
    from transformers import Idefics3ImageProcessorPil, Idefics3Processor, TextIteratorStreamer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    pixels = Idefics3ImageProcessorPil.from_pretrained(folder)
    processor = Idefics3Processor(
        pixels, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template
    )
    questions = [(TALL, "What?"), (WIDE, TALL, "And these two?")]
    wanted = [reply_to(folder, *each) for each in questions]
    inputs = processor.apply_chat_template(
        [asking(*each) for each in questions],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True},
    )
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    assert answers(compiled.generate(inputs, streamer, None, True, COUNT)) == wanted
    assert "".join(streamer) == tokenizer.decode(wanted[0])
    info = compiled.generate(
        processor=processor, prompts="What?", images=TALL, generation_len=COUNT
    )
    assert answers(info) == wanted[:1]


def test_continuous_batching_over_paths_and_urls(folder, served, tmp_path):
    WIDE.save(tmp_path / "wide.png")
    model = QEFFAutoModelForImageTextToText.from_pretrained(folder, continuous_batching=True)
    model.compile(full_batch_size=2, **SIZES)
    images, prompts = (
        [f"{served}/tall.png", tmp_path / "wide.png", TALL],
        ["What?", "What?", "Why?"],
    )
    wanted = [reply_to(folder, *each) for each in zip((TALL, WIDE, TALL), prompts, strict=True)]
    assert wanted[0] != wanted[1]
    assert answers(model.generate(images=images, prompts=prompts, generation_len=COUNT)) == wanted
    with refused(ValueError, "3 prompts came with 2 images"):
        model.generate(images=images[:2], prompts=prompts)


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_two_programs_by_hand(folder, target):
    model = QEFFAutoModelForImageTextToText.from_pretrained(folder, kv_offload=True)
    tower_file, decoder_file = model.export()
    assert tower_file.is_file() and model.onnx_path == [tower_file, decoder_file]
    language = model.compile(lang_onnx_path=decoder_file, skip_vision=True, target=target, **SIZES)
    vision = model.compile(None, tower_file, skip_lang=True, target=target)
    assert (list(language), list(vision)) == (["lang_qpc_path"], ["vision_qpc_path"])
    assert model.qpc_path == language["lang_qpc_path"]

    tile, oracle = (
        torch.randn(1, 1, 3, 32, 32, generator=torch.manual_seed(0)),
        reference_model(folder),
    )
    info = model._info
    ids = {"input_ids": [[info.pictures.placeholder] * 4], "pixel_values": tile}
    (prompt,) = _pictures.read_prompts(ids, info, info.pictures.placeholder)
    feeds = {name: each[None] for name, each in prompt.spans[0].source.inputs().items()}
    tower = QAICInferenceSession(vision["vision_qpc_path"])
    rows = tower.run({**feeds, "attention_mask": np.ones((1, 16), int)})["output"]
    with torch.no_grad():
        assert_logits_match(rows[0], oracle.get_image_features(tile).pooler_output[0].numpy())

    tokenizer = AutoTokenizer.from_pretrained(folder)
    generator = TextGeneration(tokenizer, language["lang_qpc_path"])
    generator.run_prefill("Hi", 3)
    generator.run_decode(generator.prepare_decode_inputs(), 3)
    assert generator.generated_ids[0, :3].tolist() == reference_greedy(
        folder, tokenizer.encode("Hi"), 3
    )


def test_text_alone(folder):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        QEFFAutoModelForCausalLM.from_pretrained(folder),
    )
    runner = ApiRunner(1, tokenizer, model.config, "Hi", 8, 11)
    assert runner.run_kv_model_on_ort(model.export()).tolist() == [
        reference_greedy(folder, tokenizer.encode("Hi"), 3)
    ]
    model = QEFFAutoModelForImageTextToText.from_pretrained(folder, kv_offload=True)
    model.compile(skip_vision=True, **SIZES)
    inputs = tokenizer("Hi", return_tensors="pt")
    inputs = model.model.prepare_inputs_for_generation(inputs=inputs, prefill_seq_len=32)
    assert answers(model.generate(inputs, generation_len=COUNT)) == [
        reply(reference_model(folder), inputs)
    ]
    with refused(RuntimeError, "without skip_vision"):
        model.generate(reference_inputs(folder, MESSAGES))


@pytest.mark.parametrize("part", ["text_config", "vision_config"])
def test_a_config_that_cuts_layers(folder, part):
    config, inputs = AutoConfig.from_pretrained(folder), reference_inputs(folder, MESSAGES)
    getattr(config, part).num_hidden_layers = 1
    model = QEFFAutoModelForImageTextToText.from_pretrained(folder, config=config)
    model.compile(**SIZES)
    wanted = reply(AutoModelForImageTextToText.from_pretrained(folder, config=config), inputs)
    assert wanted != reply(reference_model(folder), inputs)
    assert answers(model.generate(inputs, generation_len=COUNT)) == [wanted]


def test_cutting_layers_that_have_embeddings_of_their_own(checkpoint):
    folder = checkpoint("gemma4")
    config, inputs = AutoConfig.from_pretrained(folder), reference_inputs(folder, MESSAGES)
    text = config.text_config
    text.num_hidden_layers, text.num_kv_shared_layers, text.layer_types = 2, 0, text.layer_types[:2]
    config.vision_config.num_hidden_layers = 1
    model = QEFFAutoModelForImageTextToText.from_pretrained(folder, config=config)
    model.compile(**SIZES)
    oracle, whole = AutoModelForImageTextToText.from_config(config), reference_model(folder)
    for name, own in oracle.state_dict().items():
        own.copy_(whole.state_dict()[name][tuple(map(slice, own.shape))])
    assert answers(model.generate(inputs, generation_len=COUNT)) == [reply(oracle.eval(), inputs)]


def test_a_checkpoint_without_a_processor_takes_only_arrays(folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("preproc*"))
    model = QEFFAutoModelForImageTextToText.from_pretrained(bare)
    model.compile(**SIZES)
    inputs = reference_inputs(folder, asking(TALL, "What?"))
    assert answers(model.generate(inputs, generation_len=COUNT)) == [
        reply_to(folder, TALL, "What?")
    ]
    with refused(ValueError, "without a preprocessor_config.json"):
        model.generate(prompts="What?", images=TALL)


def test_refusals(folder, compiled, tiny_llama, monkeypatch):
    inputs = reference_inputs(folder, MESSAGES)
    ids, pixels = inputs["input_ids"], inputs["pixel_values"]
    for change, error, words in (
        ({"pixel_values": None}, RuntimeError, "lack pixel_values"),
        ({"pixel_values": pixels.long()}, RuntimeError, "must be floats"),
        ({"pixel_values": pixels[..., :16]}, RuntimeError, r"shape \[any, any, 3, 32, 32\]"),
        ({"pixel_values": pixels[:, 1:], "pixel_attention_mask": None}, RuntimeError, "has more"),
        ({"input_ids": ids[:, :30], "attention_mask": None}, RuntimeError, "has fewer"),
        ({"pixel_values_videos": pixels}, NotImplementedError, "pixel_values_videos"),
    ):
        with refused(error, words):
            compiled.generate(inputs | change)
    with refused(NotImplementedError, "runtime_ai100"):
        compiled.generate(inputs, runtime_ai100=False)
    for name in ("full_batch_size", "kv_cache_batch_size", "num_speculative_tokens"):
        with refused(ValueError, name):
            compiled.compile(**{name: 2})
    two = QEFFAutoModelForImageTextToText.from_pretrained(folder, kv_offload=True)
    with refused(ValueError, "nothing to compile"):
        two.compile(skip_vision=True, skip_lang=True)
    with refused(TypeError, "compile"):
        two.generate(inputs)
    with refused(Exception, "has no vision tower"):
        QEFFAutoModelForImageTextToText.from_pretrained(tiny_llama)
    monkeypatch.delitem(_pictures._FAMILIES, "idefics3")
    with refused(NotImplementedError, "'idefics3' processor"):
        compiled.generate(inputs)


def test_infer(folder, tiny_llama, served, tmp_path, capsys):
    def run(model, *flags):
        words = ["--model_name", str(model), "--num_cores", "1", "--prompt", "What?|Why?"]
        return infer.main(**infer.COMMAND.parse([*words, "--generation_len", str(COUNT), *flags]))

    WIDE.save(path := str(tmp_path / "wide.png"))
    info = run(folder, "--image_path", path)
    assert answers(info) == [reply_to(folder, WIDE, text) for text in ("What?", "Why?")]
    assert f"Prompt : Why?\nCompletion :{info.generated_texts[1]}" in capsys.readouterr().out
    info = run(folder, "--image-path", path, "--image-url", f"{served}/tall.png")
    assert answers(info)[0] == reply_to(folder, TALL, "What?")
    for model, flags, words in (
        (folder, ["--image_url", f"{served}/gone.png?key=secret"], r"gone.png: HTTP Error 404"),
        (folder, ["--image_url", f"{served}/"], "is not a file of"),
        (folder, ["--image_path", path + "x"], "check its path"),
        (tiny_llama, ["--image_path", path], "takes no pictures"),
    ):
        with pytest.raises(RequestError, match=words):
            run(model, *flags)
    with refused(ValueError, "must begin with http"):
        run(folder, "--image_url", path)
