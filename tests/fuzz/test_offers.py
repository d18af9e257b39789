"""What a server reads before it loads anything: qiln.toml, and Ollama's store."""

import json
import math

from qiln.cli import main
from qiln.serve.models.catalogue import Catalogue
from qiln.serve.models.config import read_config
from tests.library.test_ollama_store import store  # noqa: F401
from tests.support.fuzz import fuzz, mutate_bytes, mutate_json
from tests.support.gguf_files import converted
from tests.support.serving import on_demand
from tests.support.store_fixtures import home  # noqa: F401

CONFIG = {
    "server": {"port": 1, "keep_alive": "1h", "max_memory": "12GB", "allowed_origins": ["*"]},
    "api_keys": {"alice": "a-long-random-text"},
    "aliases": {"gpt-4.1": "helper"},
    "models": {
        "owner/name": {"weights": "q8", "kv_memory": "1GB", "speculate": "lookup", "threads": 2},
        "helper": {
            "model": "hf.co/owner/other:Q4_0",
            "ctx_len": 4096,
            "system": "Be brief.",
            "chat_template": "{{ messages }}",
            "prefix_cache_dir": "prefixes",
            "config_overrides": {"rope_theta": 1.5},
            "adapters": {"sql": "owner/sql"},
            "sampling": {"temperature": 0.2, "max_tokens": 500, "stop": ["x"], "seed": 1},
            "keep_alive": -1,
        },
    },
}
LAYERS = {
    "params": {"temperature": 0, "num_predict": 6, "num_ctx": 128, "stop": ["x"], "mirostat": 0},
    "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return "1979-05-27" if value is None else json.dumps(value)


def test_a_changed_config_file_is_read_or_refused(tmp_path):
    path = tmp_path / "qiln.toml"

    def attempt(rng):
        by_value = rng.random() < 0.8
        tables = {**CONFIG}
        if by_value:
            name = rng.choice([*CONFIG, "models", "models"])
            tables[name] = mutate_json(rng, CONFIG[name])
        data = "".join(f"{name} = {toml(table)}\n" for name, table in tables.items()).encode()
        path.write_bytes(data if by_value else mutate_bytes(rng, data))
        assert all(offer.name for offer in Catalogue(read_config(path)).offers())

    assert all(fuzz(attempt, rounds=80))


def test_a_damaged_model_in_ollamas_store_spoils_no_list(store, tmp_path, capsys):  # noqa: F811
    model, counts = converted("llama", tmp_path).read_bytes(), set()
    store("library/sound/latest", model=model, **LAYERS)

    def attempt(rng):
        layers, damage = {"model": model, "system": b"Be brief.", **LAYERS}, rng.random()
        if damage < 0.5:
            name = rng.choice(list(LAYERS))
            layers[name] = mutate_json(rng, layers[name])
        elif damage < 0.7:
            name = rng.choice(("model", "system"))
            layers[name] = mutate_bytes(rng, layers[name], within=1000)
        manifest = store("library/odd/latest", **layers)
        if damage > 0.9:
            manifest.write_bytes(mutate_bytes(rng, manifest.read_bytes()))
        elif damage > 0.7:
            manifest.write_text(json.dumps(mutate_json(rng, json.loads(manifest.read_text()))))
        listed = [each.model for each in server.ollama.list().models]
        assert "sound:latest" in listed
        for each in server.client.models.list():
            assert isinstance(each.max_model_len, int | None)
        if "odd:latest" in listed:
            assert server.ollama.show("odd").capabilities
        assert main(["list"]) == 0 and "sound" in capsys.readouterr().out
        counts.add("odd:latest" in listed)

    with on_demand() as server:
        fuzz(attempt, rounds=25, refusals=())
    assert counts == {True, False}
