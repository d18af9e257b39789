import json
import os
import shutil

import numpy as np
import onnx
import pytest
from transformers import AutoTokenizer

import qiln
from qiln.errors import CheckpointError, OptionError, PackageError, StorageError
from qiln.pipeline import recipe_for
from qiln.store import digests
from qiln.store.cache import using_cache
from qiln.store.manifest import read_export, read_package
from qiln.tokenizer.tokenizer import load_tokenizer
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import BOS, EOS, tiny_checkpoint, tiny_model
from tests.support.files import (
    contents,
    cut_in_half,
    edit_json,
    flip_a_bit,
    largest_file,
    overwrite_unseen,
)
from tests.support.oracle import assert_logits_differ, assert_logits_match, reference_logits

IDS = [5, 80, 33, 201, 7, 19]


def logits(model, **options):
    with qiln.LLM(model, **{"weights": "exact", "kv": "float32", "threads": 1, **options}) as llm:
        return llm.logits(IDS)


@pytest.fixture
def said(capsys):
    return lambda: capsys.readouterr().err


@pytest.fixture(params=["hashed", "remembered"])
def any_size(request, monkeypatch):
    """Tiny files are hashed each time; this also has them treated like large ones."""
    if request.param == "remembered":
        monkeypatch.setattr(digests, "REMEMBERED_FROM", 50_000)


def test_other_weights_of_the_same_size_and_time_are_noticed(checkpoint, tmp_path, said, any_size):
    other = tiny_checkpoint(tmp_path / "other", seed=1)
    first = logits(checkpoint)
    assert "starting from the checkpoint" in said()
    os.utime(checkpoint / "model.safetensors")
    np.testing.assert_array_equal(logits(checkpoint), first)
    assert "starting from the cached package" in said()

    overwrite_unseen(checkpoint / "model.safetensors", (other / "model.safetensors").read_bytes())
    second = logits(checkpoint)
    assert "starting from the checkpoint" in said()
    assert_logits_match(second, reference_logits(other, IDS))
    assert_logits_differ(second, first)


@pytest.mark.parametrize("out", [None, "package"])
def test_a_warm_start_hashes_no_weights(checkpoint, tmp_path, monkeypatch, out):
    monkeypatch.setattr(digests, "REMEMBERED_FROM", 50_000)
    package = qiln.compile(checkpoint, out and tmp_path / out, weights="exact")
    sizes, real = [], digests.bytes_digest

    def counting(blocks):
        blocks = list(blocks)
        sizes.append(sum(map(len, blocks)))
        return real(blocks)

    monkeypatch.setattr(digests, "bytes_digest", counting)
    logits(package if out else checkpoint)
    assert 0 < max(sizes) < 50_000 < largest_file(package).stat().st_size


def test_each_change_starts_from_the_latest_stage(checkpoint, home, said):
    first = qiln.compile(checkpoint, ctx_len=64)
    assert "starting from the checkpoint" in said()
    longer = qiln.compile(checkpoint, ctx_len=128)
    assert "reusing the packed weights" in said()
    assert largest_file(longer).samefile(largest_file(first))
    assert [read_package(p).options.ctx_len for p in (first, longer)] == [64, 128]

    with qiln.LLM(checkpoint, threads=1, kv="mxint8") as llm:
        assert (llm.ctx_len, llm.options.kv) == (256, "mxint8")
    assert "starting from the cached package" in said()

    qiln.export(checkpoint)
    assert not largest_file(qiln.compile(checkpoint, weights="int8")).samefile(largest_file(first))
    assert "starting from the cached export" in said()
    shutil.rmtree(home / "exports")
    assert qiln.compile(checkpoint, ctx_len=64) == first
    assert "starting from the cached package" in said()


def test_the_key_covers_all_that_goes_into_an_export(checkpoint, tmp_path, monkeypatch):
    a, b = (tiny_adapter(checkpoint, tmp_path / f"adapter{seed}", seed=seed) for seed in (0, 1))
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.add_tokens(["<new>"])
    variants = [
        {},
        {"continuous_batching": True},
        {"kv_cache": False},
        {"config_overrides": {"rms_norm_eps": 0.1}},
        {"tokenizer": tokenizer},
        {"adapters": {"a": a}},
        {"adapters": {"a": b}},
        {"adapters": {"b": a}},
        {"adapters": {"a": a, "b": b}},
        {"adapters": {"b": b, "a": a}},
    ]
    keys = [recipe_for(checkpoint, **variant).key for variant in variants]
    (checkpoint / "README.md").write_text("not part of the model")
    assert recipe_for(shutil.copytree(checkpoint, tmp_path / "moved" / "tiny")).key == keys[0]
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        edit_json(checkpoint / f"{name}.json", version="1.0", note=1)
        keys.append(recipe_for(checkpoint).key)
    (checkpoint / "chat_template.jinja").write_text("new")
    keys.append(recipe_for(checkpoint).key)
    monkeypatch.setattr("qiln.store.cache.VERSION", "99")
    keys.append(recipe_for(checkpoint).key)
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("damage", [cut_in_half, flip_a_bit, os.remove])
def test_any_damaged_file_in_the_cache_is_made_again(checkpoint, home, said, damage):
    folders = qiln.export(checkpoint).parent, qiln.compile(checkpoint)
    want = [contents(folder) for folder in folders]
    for file in sorted(home.glob("[ep]*s/*/[!.]*")):
        damage(file)
        assert (qiln.export(checkpoint).parent, qiln.compile(checkpoint)) == folders
        assert [contents(folder) for folder in folders] == want, file
    assert "is damaged" in said()


def test_damage_in_a_large_file_is_noticed(checkpoint, said, any_size):
    want = logits(checkpoint)
    flip_a_bit(largest_file(qiln.compile(checkpoint, weights="exact")))
    np.testing.assert_array_equal(logits(checkpoint), want)
    assert "has been changed" in said()


def test_weights_replaced_during_an_export_are_not_cached(checkpoint, home, monkeypatch):
    from qiln.graph import writer

    def write_then_change(graph, path, write=writer.write_onnx):
        write(graph, path)
        flip_a_bit(checkpoint / "model.safetensors")

    monkeypatch.setattr(writer, "write_onnx", write_then_change)
    with pytest.raises(CheckpointError, match="changed while"):
        qiln.export(checkpoint)
    assert not list(home.rglob("*.onnx"))


def test_an_export_and_a_package_stand_alone(checkpoint, tmp_path, home, monkeypatch):
    def no_links(*args):
        raise OSError("another file system")

    monkeypatch.setattr(os, "link", no_links)
    want = reference_logits(checkpoint, IDS)
    edit_json(checkpoint / "generation_config.json", eos_token_id=[9, 4])
    qiln.export(checkpoint, tmp_path / "export")
    shutil.rmtree(checkpoint)
    export = (tmp_path / "export").rename(tmp_path / "moved export")
    package = qiln.compile(export / "model.onnx", tmp_path / "package", weights="exact")
    shutil.rmtree(export)
    shutil.rmtree(home)
    package = package.rename(tmp_path / "moved package")
    assert_logits_match(logits(package), want)
    with qiln.LLM(package, threads=1) as llm:
        assert llm.info.stop_ids == (9, 4, EOS)
        assert llm.tokenizer.has_chat_template


def test_one_bos_reaches_the_model(checkpoint):
    messages, sampling = [{"role": "user", "content": "Hi"}], qiln.Sampling(max_tokens=1)
    reference = AutoTokenizer.from_pretrained(checkpoint)
    ids = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    with qiln.LLM(checkpoint, threads=1) as llm:
        for prompt in (messages, llm.tokenizer.render_chat(messages)):
            assert list(llm.submit(prompt, sampling).prompt_ids) == ids
        plain = list(llm.submit("Hi", sampling).prompt_ids)
    assert plain == reference.encode("Hi")
    assert ids.count(BOS) == plain.count(BOS) == 1


def test_a_package_keeps_its_options(checkpoint, tmp_path):
    package = qiln.compile(checkpoint, tmp_path / "out", weights="int8", ctx_len=48)
    with qiln.LLM(package, threads=1) as llm:
        assert (llm.options.weights, llm.ctx_len) == ("int8", 48)
    with qiln.LLM(package, threads=1, ctx_len=64) as llm:
        assert llm.ctx_len == 64
    for given, words in (
        ({"weights": "exact"}, "compiled with weights='int8'"),
        ({"target": "torch"}, "compiled with target='cpu'"),
        ({"config_overrides": {"num_hidden_layers": 1}}, "give its checkpoint"),
    ):
        with pytest.raises(OptionError, match=words):
            qiln.LLM(package, **given)
    with qiln.LLM(qiln.compile(checkpoint, target="onnxruntime", ctx_len=32), threads=1) as llm:
        assert llm.options.target == "onnxruntime"


@pytest.mark.parametrize("chosen", [True, False])
def test_other_files_in_an_export_folder_survive(checkpoint, tmp_path, said, chosen):
    out = tmp_path / "out" if chosen else None
    export = qiln.export(checkpoint, out)
    package = qiln.compile(export, export.parent / "x" / "qpcs")
    (export.parent / "notes.txt").write_text("mine")
    before = contents(package)
    said()
    assert qiln.export(checkpoint, out) == export
    assert qiln.compile(export, package) == package
    assert said().count("starting from the cached") == 2

    if chosen:  # another model, which has no tokenizer, takes the folder over
        checkpoint = tiny_checkpoint(tmp_path / "other", seed=1, tokenizer=False)
    cut_in_half(export.parent / "qiln-export.json")
    assert qiln.export(checkpoint, out) == export
    assert (load_tokenizer(read_export(export).folder) is None) == chosen
    assert contents(package) == before
    assert (export.parent / "notes.txt").read_text() == "mine"


def test_other_peoples_files_are_never_overwritten(checkpoint, tmp_path):
    before = contents(checkpoint)
    for stage in (qiln.export, qiln.compile):
        with pytest.raises(StorageError, match=r"tokenizer\.json is not part of an earlier"):
            stage(checkpoint, checkpoint)
        with pytest.raises(StorageError, match="is a file"):
            stage(checkpoint, checkpoint / "config.json")
    assert contents(checkpoint) == before


def test_an_export_can_be_named(checkpoint, tmp_path):
    path = qiln.export(checkpoint, tmp_path / "out" / "Tiny.onnx", continuous_batching=True)
    assert path == tmp_path / "out" / "Tiny.onnx"
    assert "batch_index" in [value.name for value in onnx.load(path).graph.input]
    renamed = qiln.export(checkpoint, tmp_path / "out", continuous_batching=True)
    assert [file.name for file in renamed.parent.glob("*.onnx")] == ["model.onnx"]


def test_a_named_export_does_not_delete_another_models(checkpoint, tiny_gpt2, tmp_path):
    first = qiln.export(checkpoint, tmp_path / "out" / "a.onnx")
    before = contents(first.parent)
    with pytest.raises(StorageError, match=r"a\.onnx.*one export"):
        qiln.export(tiny_gpt2, tmp_path / "out" / "b.onnx")
    assert contents(first.parent) == before


def test_a_tokenizer_is_not_dropped_when_an_export_is_compiled(checkpoint):
    with pytest.raises(OptionError, match="for tokenizer, give its checkpoint"):
        qiln.compile(qiln.export(checkpoint), tokenizer=checkpoint)


def test_a_foreign_onnx_file_is_refused(checkpoint, tmp_path):
    for folder in (tmp_path, qiln.export(checkpoint).parent):
        (folder / "theirs.onnx").write_bytes(b"made elsewhere")
        with pytest.raises(PackageError, match=r"not a Qiln export.*qiln export"):
            qiln.compile(folder / "theirs.onnx")
        with pytest.raises(PackageError, match="there is no file"):
            qiln.compile(folder / "missing.onnx")


def test_a_bad_option_is_refused_before_the_export(tiny_gpt2, home):
    with pytest.raises(OptionError, match="ctx_len=2048"):
        qiln.compile(tiny_gpt2, ctx_len=2048)
    assert not home.exists()


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma2"])
def test_a_model_in_memory(tmp_path, said, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "saved")
    first = logits(model)
    assert_logits_match(first, reference_logits(tmp_path / "saved", IDS))
    said()
    logits(model)
    assert "cached package" in said()
    model.get_input_embeddings().weight.data[IDS[0]] *= -1
    assert_logits_differ(logits(model), first)


@pytest.mark.parametrize(("family", "own_name"), [("gpt2", "n_layer"), ("qwen2", None)])
def test_fewer_layers_by_override(tmp_path, said, family, own_name):
    folder = tiny_checkpoint(tmp_path / "full", family)
    short = shutil.copytree(folder, tmp_path / "short")
    config = json.loads((short / "config.json").read_text())
    kinds = {"layer_types": config["layer_types"][:1]} if "layer_types" in config else {}
    edit_json(short / "config.json", **{own_name or "num_hidden_layers": 1}, **kinds)
    got = logits(folder, config_overrides={"num_hidden_layers": 1})
    assert_logits_match(got, reference_logits(short, IDS))
    assert_logits_differ(got, reference_logits(folder, IDS))


def test_overrides_are_never_dropped_in_silence(checkpoint, said):
    want = logits(checkpoint)
    assert_logits_differ(logits(checkpoint, config_overrides={"rope_theta": 10.0}), want)
    export = qiln.export(checkpoint, config_overrides={"eos_token_id": [3], "use_cache": False})
    assert read_export(export).info.stop_ids == (3,)
    assert "'use_cache' has no effect" in said()
    with pytest.raises(OptionError, match="did you mean num_hidden_layers"):
        qiln.export(checkpoint, config_overrides={"num_hiden_layers": 1})


def test_an_override_that_another_setting_outranks_is_reported(tmp_path, said):
    folder = tiny_checkpoint(tmp_path / "gemma", "gemma3_text", tokenizer=False)
    overrides = {"rope_theta": 10.0, "sliding_window": 4, "num_hidden_layers": 2}
    assert recipe_for(folder, config_overrides=overrides).model.graph()
    assert said() == "qiln: the config override 'rope_theta' has no effect on this model\n"


def test_a_callers_tokenizer_goes_into_the_export(checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.chat_template = "mine"
    cut_in_half(checkpoint / "tokenizer.json")
    saved = load_tokenizer(qiln.export(checkpoint, tokenizer=tokenizer).parent)
    assert saved.render_chat([{"role": "user", "content": "Hi"}]) == "mine"


def test_the_cache_root_can_be_chosen(checkpoint, tmp_path, home):
    with using_cache(tmp_path / "chosen"):
        assert qiln.compile(checkpoint).is_relative_to(tmp_path / "chosen")
    assert not home.exists()
    assert qiln.export(checkpoint).is_relative_to(home)
