import gguf

from qiln.checkpoint.gguf.reading import read_gguf
from qiln.pipeline import recipe_for
from qiln.tokenizer.gguf import gguf_tokenizer
from tests.fixtures.make_gguf_fixtures import MODELS
from tests.support.fuzz import fuzz, mutate_bytes, mutate_json
from tests.support.gguf_files import archived, converted, read_parts, write_gguf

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


def test_changed_settings_and_shapes_are_assembled_or_refused(tmp_path):
    known, path = {}, tmp_path / "m.gguf"

    def attempt(rng):
        name = rng.choice(list(MODELS))
        if name not in known:
            known[name] = read_parts(converted(name, tmp_path))
        metadata, tensors = map(dict, known[name])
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
            tensors[tensor] = rng.choice(
                (values.ravel(), values[None], values[:1], values.T.copy())
            )
        path.unlink(missing_ok=True)
        recipe = recipe_for(write_gguf(path, metadata, tensors))
        assert recipe.model.graph().ops
        for each in recipe.checkpoint.tensors.values():
            assert each.read().shape == each.shape

    assert all(fuzz(attempt, rounds=120))


def test_changed_vocabularies_are_built_or_refused():
    kinds = {"model": "llama"}, {"model": "gpt2", "pre": "qwen2", "merges": ["a b"]}

    def attempt(rng):
        stated = mutate_json(rng, {**VOCABULARY, **rng.choice(kinds)})
        if isinstance(stated, dict):
            metadata = {f"tokenizer.ggml.{key}": value for key, value in stated.items()}
            if tokenizer := gguf_tokenizer(metadata, "m"):
                tokenizer.decode(tokenizer.encode("ab A"))

    assert all(fuzz(attempt, rounds=200))
