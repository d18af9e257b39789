"""CLIP and SigLIP put pictures and texts into one space, as transformers does."""

import json
import shutil
import threading
import weakref

import numpy as np
import pytest

from qiln import LLM
from qiln.engine.source_runner import SourceRunner
from qiln.errors import RequestError, UnsupportedError
from qiln.models.dual_encoders import DUAL_ENCODERS
from qiln.tokenizer.tokenizer import load_tokenizer
from tests.models.editing import edit_config, edit_tensors, read_config
from tests.support.checkpoints import (
    BOS,
    VOCAB,
    randomised,
    save_tiny_tokenizer,
    tiny_checkpoint,
)
from tests.support.qaic import stand_in_sdk
from tests.vision.kits import picture
from tests.vision.kits.llava import TOWER, image_processor

EOS = BOS + 1
TEXTS = ["A Cat", "two dogs on the grass", "", "one</s>two"]
PICTURES = [picture(*size) for size in ((150, 70), (61, 101), (40, 40), (333, 9), (2, 3))]
EXACT = {"weights": "exact", "threads": 1}
PROCESSORS = {
    "clip": {"image_processor_type": "CLIPImageProcessor", "size": 43, "crop_size": 40},
    "siglip": {"image_processor_type": "SiglipImageProcessor", "size": {"height": 40, "width": 40}},
    "siglip2": {
        "image_processor_type": "Siglip2ImageProcessor",
        "patch_size": 8,
        "max_num_patches": 30,
    },
}


def dual_checkpoint(folder, family):
    import torch
    from tokenizers import Tokenizer, processors
    from transformers import AutoConfig, AutoModel

    text = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 72, "pad_token_id": 1}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 24}
    text |= {"bos_token_id": BOS, "eos_token_id": EOS, "projection_size": 48}
    vision = {**TOWER, "num_patches": 36}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, projection_dim=40)
    torch.manual_seed(0)  # CLIP's class embedding keeps its first values
    model = AutoModel.from_config(config)
    scale = model.logit_scale
    del model.logit_scale  # a lone number, which the random draw has no rule for
    randomised(model).logit_scale = scale
    model.save_pretrained(folder)
    save_tiny_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ends = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[family]))
    return folder


def reference(folder, texts=TEXTS, pictures=PICTURES, model=None, tokenizer=None):
    """SigLIP was trained on lower-cased texts, padded to one length, with no mask."""
    import torch
    from transformers import AutoModel, PreTrainedTokenizerFast

    model = model or AutoModel.from_pretrained(folder)
    tokenizer = tokenizer or PreTrainedTokenizerFast.from_pretrained(folder)
    if model.config.model_type != "clip":
        texts = [text.lower() for text in texts]
    length = model.config.text_config.max_position_embeddings
    ids = tokenizer(texts, padding="max_length", max_length=length, truncation=True)["input_ids"]
    pixels = image_processor(folder)(pictures, return_tensors="pt")
    with torch.no_grad():
        output = model(input_ids=torch.tensor(ids), **pixels)
    return output.text_embeds.numpy(), output.image_embeds.numpy()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: dual_checkpoint(tmp_path_factory.mktemp(name), name) for name in DUAL_ENCODERS}


@pytest.fixture(scope="module", params=DUAL_ENCODERS)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture(scope="module")
def want(folder):
    texts, pictures = reference(folder)
    for vectors in (texts[:3], pictures):  # or a wrong one could pass
        assert (vectors @ vectors.T - np.eye(len(vectors))).max() < 0.998
    return texts, pictures


@pytest.mark.parametrize("target", ["cpu", "onnxruntime", "torch", "qaic"])
def test_vectors_match(folder, want, target, tmp_path):
    own = {"kv": "float32"} if target == "cpu" else {}
    with stand_in_sdk(tmp_path), LLM(folder, target=target, weights="exact", **own) as llm:
        tolerance = 2e-3 if target == "qaic" else 1e-5
        np.testing.assert_allclose(llm.embed(TEXTS), want[0], atol=tolerance)
        np.testing.assert_allclose(llm.embed(images=PICTURES), want[1], atol=tolerance)


def test_the_default_format_is_close_and_has_the_same_bits_in_any_company(folder, want):
    with LLM(folder) as llm:
        texts, pictures = llm.embed(TEXTS), llm.embed(images=PICTURES)
    assert (texts * want[0]).sum(1).min() > 0.999
    assert (pictures * want[1]).sum(1).min() > 0.999
    with LLM(folder, threads=1) as llm:
        np.testing.assert_array_equal(llm.embed(images=PICTURES[1]), pictures[1:2])
        np.testing.assert_array_equal(llm.embed(TEXTS[1]), texts[1:2])
        short = pictures[:, :8] / np.linalg.norm(pictures[:, :8], axis=1, keepdims=True)
        np.testing.assert_allclose(llm.embed(images=PICTURES, dimensions=8), short, atol=1e-6)
        assert llm.embed(images=[]).shape == (0, texts.shape[1])


def test_clip_as_it_was_first_published(folders, tmp_path):
    """It pools at the largest id, which is not the end here, and the older spelling wins."""
    folder = shutil.copytree(folders["clip"], tmp_path / "clip")
    text = read_config(folder)["text_config"] | {"eos_token_id": 2}
    edit_config(folder, text_config=text | {"hidden_act": "relu"}, text_config_dict=text)
    ids = {f"{half}_model.embeddings.position_ids": np.arange(9) for half in ("text", "vision")}
    edit_tensors(folder, lambda tensors: tensors | ids)
    texts = ["one<pad>two" + " and" * 30, "two<pad>"]
    with LLM(folder, kv="float32", **EXACT) as llm:
        got = llm.embed(texts, truncate=True)
    np.testing.assert_allclose(got, reference(folder, texts)[0], atol=1e-5)


def test_an_adapter_changes_both_halves(folders, tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    torch.manual_seed(0)
    folder, targets = folders["clip"], ["q_proj", "fc2", "visual_projection", "text_projection"]
    settings = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    tuned = get_peft_model(AutoModel.from_pretrained(folder), settings).eval()
    tuned.save_pretrained(tmp_path)
    (texts, pictures), plain = reference(folder, model=tuned), reference(folder)[1]
    assert np.abs(pictures - plain).max() > 0.01
    with LLM(folder, kv="float32", adapters={"tuned": tmp_path}, **EXACT) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS, "tuned"), texts, atol=1e-5)
        got = llm.embed(images=[PICTURES[0]] * 2, adapters=["tuned", None])
    np.testing.assert_allclose(got, [pictures[0], plain[0]], atol=1e-5)


def test_texts_neither_open_the_tower_nor_wait_for_it(folders, monkeypatch):
    began, go_on, run = threading.Event(), threading.Event(), SourceRunner._run

    def held(*arguments):
        began.set()
        assert go_on.wait(60)
        return run(*arguments)

    monkeypatch.setattr(SourceRunner, "_run", held)
    with LLM(folders["siglip"], **EXACT) as llm:
        alone, got = llm.embed(TEXTS), []
        assert not llm._batcher.spans.runner._runners
        thread = threading.Thread(target=lambda: got.append(llm.embed(images=PICTURES)))
        thread.start()
        assert began.wait(60)
        np.testing.assert_array_equal(llm.embed(TEXTS), alone)
        assert not got
        go_on.set()
        thread.join()
    assert len(got[0]) == len(PICTURES)


def test_a_long_list_keeps_few_pictures_in_memory(folders, monkeypatch):
    from qiln.llm import embed_pictures

    alive, counts, source_of = weakref.WeakSet(), [], embed_pictures.source_of

    def watched(tile):
        alive.add(source := source_of(tile))
        counts.append(len(alive))
        return source

    monkeypatch.setattr(embed_pictures, "source_of", watched)
    with LLM(folders["clip"], **EXACT) as llm:
        got = llm.embed(images=(picture(50, 40, seed) for seed in range(200)))
    assert len(np.unique(got, axis=0)) == 200
    assert max(counts) < 50


def test_what_is_wrong_is_named(folders, tmp_path):
    with LLM(folders["siglip"], ctx_len=20, **EXACT) as llm:
        with pytest.raises(RequestError, match=r"images\[40\]: the picture is not a file of"):
            llm.embed(images=[*PICTURES * 8, b"no picture"])
        with pytest.raises(RequestError, match=r"images\[0\]: .*missing\.png cannot be read"):
            llm.embed(images=tmp_path / "missing.png")
        with pytest.raises(RequestError, match="texts or images"):
            llm.embed(TEXTS, images=PICTURES)
        with pytest.raises(RequestError, match="prompt is no setting for pictures"):
            llm.embed(images=PICTURES, prompt="a photo of")
        with pytest.raises(RequestError, match="use ctx_len=24"):
            llm.embed("cat")
        assert len(llm.embed(images=PICTURES)) == len(PICTURES)
    blind = shutil.copytree(folders["clip"], tmp_path / "blind")
    (blind / "preprocessor_config.json").write_text('{"size": 40, "crop_size": 32}')
    with LLM(blind, **EXACT) as llm:
        assert len(llm.embed(TEXTS)) == len(TEXTS)
        with pytest.raises(RequestError, match=f"pools a text at the token {EOS}"):
            llm.embed([5, 6, 7])
        with pytest.raises(UnsupportedError, match=r"cannot embed pictures, as .* crop_size = 32"):
            llm.embed(images=PICTURES)
    with (
        LLM(tiny_checkpoint(tmp_path / "llama"), **EXACT) as llm,
        pytest.raises(UnsupportedError, match="cannot embed pictures; CLIP and SigLIP"),
    ):
        llm.embed(images=PICTURES)


def test_a_table_of_pictures_is_embedded_and_resumed(folders, tmp_path, capsys):
    from qiln.cli import main

    PICTURES[0].save(tmp_path / "wide.png")
    table, output = tmp_path / "photos.csv", tmp_path / "vectors.jsonl"
    table.write_text("file,owner\nwide.png,Ann\ntall.png,Bo\n")
    command = ["embed", str(folders["clip"]), "--weights", "exact", "--image-column", "file"]
    command += ["--prompts-file", str(table), "--output", str(output)]
    assert main(command)
    assert "tall.png cannot be read" in output.read_text()
    PICTURES[1].save(tmp_path / "tall.png")
    capsys.readouterr()
    assert not main(command)
    assert "1 embedded, 0 failed" in capsys.readouterr().err
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    want = reference(folders["clip"])[1][:2]
    np.testing.assert_allclose([row["embedding"] for row in rows], want, atol=1e-5)
    assert main([*command, "--truncate"])
    assert "--truncate is for texts" in capsys.readouterr().err


def test_siglips_tokenizer_drops_all_punctuation(tmp_path):
    save_tiny_tokenizer(tmp_path)
    want = load_tokenizer(tmp_path).encode("its inout")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "SiglipTokenizer"}')
    assert load_tokenizer(tmp_path).encode(" it's ,\t<in/out>!") == want


REAL = "google/siglip-base-patch16-224"
REAL_TEXTS = ["A red circle.", "a blue square", "Black/white <stripes>,  it's 5 o'clock!", "Éé 猫"]


@pytest.mark.slow
def test_siglip_on_its_real_weights(tmp_path):
    from pathlib import Path

    from huggingface_hub import snapshot_download
    from PIL import Image, ImageDraw
    from transformers import AutoTokenizer

    folder, tokenizer = Path(snapshot_download(REAL)), AutoTokenizer.from_pretrained(REAL)
    circle, square = (Image.new("RGB", (320, 240), "white") for _ in range(2))
    ImageDraw.Draw(circle).ellipse((80, 40, 240, 200), "red")
    ImageDraw.Draw(square).rectangle((80, 40, 240, 200), "blue")
    pictures = [circle, square, picture(500, 333)]
    want = reference(folder, REAL_TEXTS, pictures, tokenizer=tokenizer)
    for weights, least in (("exact", 0.999999), (None, 0.999)):
        with LLM(REAL, weights=weights) as llm:
            got = llm.embed(REAL_TEXTS), llm.embed(images=pictures)
        cosines = [(ours * theirs).sum(1) for ours, theirs in zip(got, want, strict=True)]
        assert np.concatenate(cosines).min() > least
        assert (got[1][:2] @ got[0].T).argmax(1).tolist() == [0, 1]
    tokenizer.save_pretrained(tmp_path)  # as a model is saved after tuning: no tokenizer.json
    saved = load_tokenizer(tmp_path)
    for text in map(str.lower, REAL_TEXTS):
        assert saved.encode(text) == tokenizer(text)["input_ids"]
    assert saved.pad_id == tokenizer.pad_token_id
