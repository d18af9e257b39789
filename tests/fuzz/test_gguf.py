import functools

import gguf
import pytest

from qiln.adapters.reader import AdapterTensors, read_adapter
from qiln.checkpoint.gguf.lora import read_lora
from qiln.checkpoint.gguf.reading import read_gguf
from qiln.pipeline import recipe_for
from qiln.tokenizer.gguf import gguf_tokenizer
from tests.fixtures.make_mmproj_fixtures import MODELS as SEEING
from tests.library.test_ollama_store import base_adapter_and_merged
from tests.support.fuzz import fuzz, mutate_bytes, mutate_json
from tests.support.gguf_files import (
    ARCHIVE,
    OLLAMA_ARCHIVE,
    POOLED_ARCHIVE,
    archived,
    converted,
    converted_pair,
    read_parts,
    write_gguf,
)

ODD_SETTINGS = (
    0,
    1,
    2,
    3,
    33,
    2**31 - 1,
    -1,
    0.5,
    float("nan"),
    True,
    "x",
    [1],
    [0, 0, 0, 0],
    ["x"],
)
VOCABULARY = {
    "tokens": ["<unk>", "<s>", "a", "b", "ab", "\u2581", "<0x41>"],
    "token_type": [2, 3, 1, 1, 1, 1, 6],
    "scores": [0.0] * 7,
    "bos_token_id": 1,
    "add_bos_token": True,
}


def test_changed_headers_are_read_or_refused(tmp_path):
    original, path = archived()["mixtral.gguf"], tmp_path / "m.gguf"
    end = gguf.GGUFReader(converted("mixtral", tmp_path)).data_offset

    def attempt(rng):
        path.unlink(missing_ok=True)  # it may still be mapped
        path.write_bytes(mutate_bytes(rng, original, within=end))
        for tensor in read_gguf([path]).tensors.values():
            assert tensor.read().shape == tensor.shape

    assert all(fuzz(attempt, rounds=200))


parts_of = functools.cache(read_parts)


def write_changed(rng, original, path):
    """A copy in which one setting or one tensor is odd or missing."""
    metadata, tensors = map(dict, parts_of(original))
    metadata = {key: value for key, value in metadata.items() if value[0] != []}  # unwritable
    key = rng.choice([key for key in metadata if not key.startswith("general.")])
    tensor, change = rng.choice(list(tensors)), rng.random()
    if change < 0.5:
        metadata[key] = rng.choice(ODD_SETTINGS)
    elif change < 0.65:
        del metadata[key]
    elif change < 0.75:
        del tensors[tensor]
    else:
        values = tensors[tensor]
        tensors[tensor] = rng.choice((values.ravel(), values[None], values[:1], values.T.copy()))
    path.unlink(missing_ok=True)  # it may still be mapped
    return write_gguf(path, metadata, tensors)


def assembled(path):
    recipe = recipe_for(path)
    assert all(recipe.model.graph(graph.name).ops for graph in recipe.model.info.graphs)
    for each in recipe.checkpoint.tensors.values():
        assert each.read().shape == each.shape
    return recipe.model.info


@pytest.mark.parametrize(
    ("archive", "rounds"),
    [(ARCHIVE, 120), (OLLAMA_ARCHIVE, 30), (POOLED_ARCHIVE, 20)],
    ids=["decoders", "ollama", "pooled"],
)
def test_changed_settings_and_shapes_are_assembled_or_refused(tmp_path, archive, rounds):
    names = sorted(name.removesuffix(".gguf") for name in archived(archive) if ".gguf" in name)
    if archive == OLLAMA_ARCHIVE:
        names.remove("gpt_oss")  # its packed tensors cannot be written again

    def attempt(rng):
        original = converted(rng.choice(names), tmp_path, archive)
        assembled(write_changed(rng, original, tmp_path / "m.gguf"))

    assert all(fuzz(attempt, rounds=rounds))


def test_a_changed_mmproj_file_sees_or_leaves_text_as_it_was(tmp_path):
    seeing = set()

    def attempt(rng):
        name = rng.choice(sorted(SEEING))
        (folder := tmp_path / name).mkdir(exist_ok=True)
        model, mmproj = converted_pair(name, folder)
        write_changed(rng, mmproj.replace(tmp_path / mmproj.name), mmproj)
        info = assembled(model)
        assert bool(info.pictures) != bool(info.no_pictures)
        seeing.add(bool(info.pictures))

    fuzz(attempt, rounds=30, refusals=())
    assert seeing == {True, False}


def test_a_changed_adapter_is_read_or_refused(tmp_path):
    base, original, _ = base_adapter_and_merged(converted("llama", tmp_path), tmp_path)
    info = assembled(base)

    def attempt(rng):
        config, tensors = read_lora(write_changed(rng, original, tmp_path / "a.gguf"), base)
        assert read_adapter(AdapterTensors(config, tensors), info).pairs

    assert all(fuzz(attempt, rounds=60))


def test_changed_vocabularies_are_built_or_refused():
    kinds = {"model": "llama"}, {"model": "gpt2", "pre": "qwen2", "merges": ["a b"]}

    def attempt(rng):
        stated = mutate_json(rng, {**VOCABULARY, **rng.choice(kinds)})
        if isinstance(stated, dict):
            metadata = {f"tokenizer.ggml.{key}": value for key, value in stated.items()}
            if tokenizer := gguf_tokenizer(metadata, "m"):
                tokenizer.decode(tokenizer.encode("ab A"))

    assert all(fuzz(attempt, rounds=200))
