"""Models in a store that is laid out as Ollama's is."""

import hashlib
import io
import json

import numpy as np
import pytest

import qiln
from qiln.adapters.reader import AdapterTensors
from qiln.checkpoint.gguf.lora import read_lora
from qiln.cli import main
from qiln.errors import AdapterError
from tests.support.gguf_files import PROMPT, converted, converted_pair, read_parts, write_gguf
from tests.support.serving import on_demand
from tests.vision.kits import picture

EXACT = {"weights": "exact", "kv": "float32", "threads": 1}
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}>"
HI = [{"role": "user", "content": "Hi"}]
MODULES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


@pytest.fixture
def store(tmp_path, monkeypatch):
    root = tmp_path / "ollama"
    (root / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(root))

    def blob(kind, content):
        data = content.read_bytes() if hasattr(content, "read_bytes") else content
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        digest = hashlib.sha256(data).hexdigest()
        (root / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    def add(name, **layers):
        config = blob("config", {"model_family": "llama", "model_type": "1M", "file_type": "F32"})
        path = root / "manifests" / "registry.ollama.ai" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        listed = [blob(kind, content) for kind, content in layers.items()]
        path.write_text(json.dumps({"schemaVersion": 2, "config": config, "layers": listed}))
        return path

    add.files = lambda: {p: p.stat().st_mtime_ns for p in root.rglob("*")}
    return add


def base_adapter_and_merged(model, folder):
    """llama.cpp adds alpha / rank * b @ a to each matrix as the file has it."""
    metadata, tensors = read_parts(model)
    metadata["tokenizer.chat_template"] = TEMPLATE
    random, factors, merged = np.random.default_rng(0), {}, dict(tensors)
    for number, module in enumerate(MODULES):
        name, rank = f"blk.{number % 2}.{module}.weight", 2 + 2 * (number % 2)
        rows, columns = tensors[name].shape
        a, b = (0.1 * random.standard_normal(s, "f") for s in ((rank, columns), (rows, rank)))
        factors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        merged[name] = (tensors[name] + 6 / rank * b @ a).astype("f")
    about = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}
    about["general.architecture"] = metadata["general.architecture"]
    return (
        write_gguf(folder / "base.gguf", metadata, tensors),
        write_gguf(folder / "adapter.gguf", about, factors),
        write_gguf(folder / "merged.gguf", metadata, merged),
    )


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2"])
def test_an_adapter_equals_the_merged_file(family, tmp_path):
    base, adapter, merged = base_adapter_and_merged(converted(family, tmp_path), tmp_path)
    adapters = {"a": AdapterTensors(*read_lora(adapter, base))}
    with qiln.LLM(base, adapters=adapters, **EXACT) as llm, qiln.LLM(merged, **EXACT) as whole:
        want = whole.logits(PROMPT)
        limit = 1e-3 * np.abs(want).max()
        assert np.abs(llm.logits(PROMPT, "a") - want).max() < limit
        assert np.abs(llm.logits(PROMPT) - want).max() > 10 * limit
    with pytest.raises(AdapterError, match="another architecture"):
        read_lora(adapter, converted("gpt2", tmp_path))


def test_a_model_is_served_with_its_layers(store, tmp_path, home, capsys):
    model, projector = converted_pair("idefics3", tmp_path)  # a Llama that has a tokenizer
    projector.unlink()
    base, adapter, merged = base_adapter_and_merged(model, tmp_path)
    params = {"temperature": 0, "num_predict": 6, "num_ctx": 128, "repeat_penalty": 1.3}
    examples = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    layers = {"params": params, "system": b"Be brief.", "messages": examples}
    store("library/tuned/latest", model=base, adapter=adapter, template=b"{{ .Prompt }}", **layers)
    broken = store("someone/broken/1b", model=base)
    broken.write_text(broken.read_text().replace("sha256:", "sha256:../"))
    before = store.files()
    with qiln.LLM(merged, **EXACT) as llm, on_demand(flags=EXACT) as server:
        [_, listed] = server.ollama.list().models  # after the merged file
        assert (listed.model, listed.details.quantization_level) == ("tuned:latest", "F32")
        assert "passing over Ollama's someone/broken:1b" in capsys.readouterr().err
        assert server.ollama.show("tuned").capabilities == ["completion", "tools"]
        messages = [{"role": "system", "content": "Be brief."}, *examples, *HI]
        want = llm.chat(messages, qiln.Sampling(max_tokens=6, repetition_penalty=1.3, logprobs=0))
        reply = server.ollama.chat("tuned", HI, logprobs=True)
        assert (reply.message.content, reply.prompt_eval_count) == (want.text, want.prompt_tokens)
        assert np.allclose([each.logprob for each in reply.logprobs], want.logprobs, atol=1e-3)
        other = server.client.chat.completions.create(model="tuned", messages=HI)
        assert (other.model, other.choices[0].message.content) == ("tuned:latest", want.text)
        assert server.ollama.ps().models[0].context_length == 128
    assert main(["rm", "tuned"]) == 0 and store.files() == before
    assert not list((home / "links").iterdir())
    assert len(list((home / "packages").iterdir())) == 1  # that of the merged file


def test_a_projector_lets_it_see(store, tmp_path):
    model, projector = converted_pair("idefics3", tmp_path)
    store("library/eyes/2b", model=model, projector=projector)
    image, file = picture(40, 30), io.BytesIO()
    image.save(file, "PNG")
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
    with qiln.LLM(model, **EXACT) as llm, on_demand(flags=EXACT) as server:
        assert "vision" in server.ollama.show("eyes:2b").capabilities
        want = llm.chat([{"role": "user", "content": content}], qiln.Sampling(max_tokens=5))
        options = {"temperature": 0, "num_predict": 5}
        got = server.ollama.generate("eyes:2b", "What?", images=[file.getvalue()], options=options)
        assert (got.response, got.prompt_eval_count) == (want.text, want.prompt_tokens)
