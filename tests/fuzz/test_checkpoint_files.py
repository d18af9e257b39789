"""config.json and a checkpoint's other JSON files, through everything that reads them."""

import json
import shutil

import pytest

from qiln.graph.verify import verify
from qiln.pipeline import recipe_for
from qiln.pipeline.summary import summarise
from qiln.tokenizer.tokenizer import load_tokenizer
from tests.support.checkpoints import tiny_checkpoint
from tests.support.fuzz import fuzz, mutate_bytes, mutate_json


def changing(paths, use):
    originals = {path: path.read_bytes() for path in paths}

    def attempt(rng):
        path = rng.choice(paths)
        changed = json.dumps(mutate_json(rng, json.loads(originals[path]))).encode()
        path.write_bytes(changed if rng.random() < 0.75 else mutate_bytes(rng, originals[path]))
        try:
            use(path.parent)
        finally:
            path.write_bytes(originals[path])

    return attempt


def test_a_changed_config_makes_a_sound_graph_or_is_refused(tmp_path):
    families = ("llama", "gpt2", "gemma2", "mixtral", "falcon", "mpt")
    folders = [tiny_checkpoint(tmp_path / name, name, tokenizer=False) for name in families]
    paths = [folder / "config.json" for folder in folders] + [folders[0] / "generation_config.json"]

    def use(folder):
        recipe = recipe_for(folder)
        verify(recipe.model.graph())
        json.dumps([recipe.key, summarise(recipe.checkpoint)])

    accepted, refused = fuzz(changing(paths, use))
    assert accepted and refused


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_changed_tokenizer_works_or_is_refused(tiny_llama, tmp_path, name):
    def use(folder):
        tokenizer = load_tokenizer(folder)
        tokenizer.save(tmp_path)
        tokenizer.decode(tokenizer.encode("the sea, é"))
        tokenizer.encode_chat([{"role": "user", "content": "Hi"}])

    folder = shutil.copytree(tiny_llama, tmp_path / "tiny")
    accepted, refused = fuzz(changing([folder / name], use))
    assert accepted and refused
