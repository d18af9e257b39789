"""No step program and no step, however wrong, may do worse than be refused.

`make sanitize` runs this under AddressSanitizer, which turns a stray access into a failure.
"""

import json
import mmap
from dataclasses import replace

import msgspec
import numpy as np
import pytest

import qiln
from qiln.options import Options
from qiln.pipeline import prepare
from qiln.runner import Chunk
from qiln.targets import get_target
from qiln.targets.cpu import program
from qiln.targets.cpu.run.loader import StoredProgram
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.encoders import tiny_pooled
from tests.support.fuzz import ODD_NUMBERS, fuzz, mutate_bytes, mutate_json
from tests.support.gguf_files import POOLED_ARCHIVE, PROMPT, converted, converted_pair
from tests.support.recognisers import sound, tiny_parakeet, tiny_wav2vec2
from tests.vision.kits import asking, picture


class HeapCopy(bytearray):
    """In place of the mapped weights, because a sanitizer guards only the heap."""

    def __init__(self, descriptor, *_, **__):
        with open(descriptor, "rb", closefd=False) as file:
            super().__init__(file.read())


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("programs"), []
    for family, weights in [
        ("gpt2", "exact"),
        ("mixtral", "int4"),
        ("gemma2", "mxfp6"),
        ("mpt", "int8"),
        ("llama", "q5"),
        ("mixtral", "q4"),
    ]:
        model = tiny_checkpoint(folder / f"{family}-{weights}", family)
        adapters = {"a": tiny_adapter(model, folder / "adapter")} if family == "gpt2" else None
        made.append(prepare(model, Options(weights=weights, ctx_len=160), adapters=adapters))
    return made


def number(rng, usual):
    return rng.choice(ODD_NUMBERS) if rng.random() < 0.02 else usual


def random_chunk(rng, adapters):
    count = rng.choice((1, 1, 2, 9, 70))
    tokens = [rng.randrange(300) for _ in range(count - 1)] + [number(rng, 5)]
    pages = [number(rng, rng.randrange(5)) for _ in range(rng.choice((5, 5, 5, 5, 4)))]
    start, wanted = number(rng, rng.randrange(160 - count)), number(rng, rng.randint(0, count))
    return Chunk(tokens, start, pages, number(rng, rng.randint(0, adapters)), wanted)


def test_damaged_programs_and_wild_steps(packages, tmp_path, monkeypatch):
    monkeypatch.setattr(mmap, "mmap", HeapCopy)

    def attempt(rng):
        package, options = rng.choice(packages)
        text, weights = (
            (package.folder / name).read_bytes()
            for name in (program.PROGRAM_FILE, program.WEIGHTS_FILE)
        )
        damage = rng.random()
        if damage < 0.7:
            document = json.loads(text)
            part = rng.choice(["ops", "ops", "ops", *document])
            document[part] = mutate_json(rng, document[part])
            text = json.dumps(document).encode()
        elif damage < 0.8:
            text = mutate_bytes(rng, text)
        elif damage < 0.85:
            weights = rng.randbytes(len(weights))
        elif damage < 0.9:
            weights = mutate_bytes(rng, weights)
        (tmp_path / program.PROGRAM_FILE).write_bytes(text)
        (tmp_path / program.WEIGHTS_FILE).write_bytes(weights)
        kv, threads = rng.choice(("float32", "float16", "mxint8")), rng.randint(1, 3)
        options = replace(options, kv=kv, threads=threads, max_batch=1)
        runner = get_target("cpu").open(replace(package, folder=tmp_path), options)
        for _ in range(2):
            chunks = [
                random_chunk(rng, len(package.info.adapters)) for _ in range(rng.randint(1, 2))
            ]
            assert runner.step(chunks).logits.shape == (sum(chunk.wanted for chunk in chunks), 300)
        layer, pages = number(rng, 1), [number(rng, 0), 1]
        keys, values = runner.read_kv(layer, pages, number(rng, 40) % 100)
        runner.write_kv(layer, pages, keys, np.negative(values))

    accepted, refused = fuzz(attempt, rounds=400)
    assert accepted > 20 and refused > 20


def generate(llm):
    return llm.generate([PROMPT, PROMPT[:3]], qiln.Sampling(max_tokens=3, ignore_eos=True))


def see(llm):
    return llm.chat(asking(picture(50, 30), "What?"), qiln.Sampling(max_tokens=2))


def embed(llm):
    return llm.embed(["A short text.", "And a somewhat longer one."])


def hear(llm):
    return llm.transcribe([sound(1)])


def decoder(name):
    return lambda folder: converted(name, folder), generate


def seeing(name):
    return lambda folder: converted_pair(name, folder)[0], see


# Between them, these have the ops and fields that a plain decoder lacks.
MODELS = {
    **{name: decoder(name) for name in ("qwen4_exp", "deepseek_v3", "nemotron_h_moe", "lfm2")},
    **{name: seeing(name) for name in ("gemma4-large", "qwen2_5_vl")},
    "t5": (lambda folder: converted("t5", folder, POOLED_ARCHIVE), generate),
    "deberta": (lambda folder: tiny_pooled(folder, "deberta-v2"), embed),
    "wav2vec2": (lambda folder: tiny_wav2vec2(folder).folder, hear),
    "parakeet": (lambda folder: tiny_parakeet(folder, "tdt").folder, hear),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_changed_op_of_any_graph(name, tmp_path, monkeypatch):
    make, use = MODELS[name]
    package = qiln.compile(make(tmp_path), weights="exact")
    monkeypatch.setattr(mmap, "mmap", HeapCopy)
    build = StoredProgram.build

    def attempt(rng):
        chosen = rng.choice(graphs)

        def build_changed(stored, *arguments):
            if stored._graph == chosen:
                ops = list(stored.program.ops)
                kind = rng.choice(sorted({op["is"] for op in ops}))  # so that rare ones count
                at = rng.choice([n for n, op in enumerate(ops) if op["is"] == kind])
                text = json.dumps(mutate_json(rng, ops[at]))
                ops[at] = msgspec.json.decode(text, type=program.Fields)
                stored.program = msgspec.structs.replace(stored.program, ops=tuple(ops))
            return build(stored, *arguments)

        monkeypatch.setattr(StoredProgram, "build", build_changed)
        with qiln.LLM(package, threads=rng.randint(1, 2), max_batch=2) as llm:
            assert use(llm) is not None

    with qiln.LLM(package, threads=1) as llm:
        graphs = llm.info.graphs
        use(llm)
    assert fuzz(attempt, rounds=15)[1]
