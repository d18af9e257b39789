import openai
import pytest

from qiln import Sampling
from tests.support.fake_runner import fake_llm
from tests.support.serving import server_thread


def load(server, name, path, **more):
    body = {"lora_name": name, "lora_path": str(path), **more}
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def names(server):
    return [model.id for model in server.client.models.list()]


def test_load_replace_and_unload(server, twin, adapter_dir):
    def answer():
        body = {"model": "team/new", "prompt": "Hi", "temperature": 0}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    spare, sql = twin.generate(["Hi"] * 2, Sampling(max_tokens=16), ["spare", "sql"])
    assert load(server, "team/new", "spare").status_code == 200
    assert names(server) == ["tiny", "sql", "poems", "team/new"]
    assert server.client.models.retrieve("team/new").parent == "tiny"
    assert "load_inplace" in load(server, "team/new", "sql").text
    assert answer() == spare.text != sql.text
    assert load(server, "team/new", adapter_dir / "sql", load_inplace=True).status_code == 200
    assert answer() == sql.text
    assert [unload(server, "team/new").status_code for _ in range(2)] == [200, 404]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("team/new")


def test_only_the_named_folder_can_be_loaded_from(server, adapter_dir, tmp_path):
    outside = adapter_dir.with_name("adapters-private")
    outside.mkdir()
    for file in (adapter_dir / "sql").iterdir():
        (outside / file.name).write_bytes(file.read_bytes())
    link = adapter_dir / "sql" / "link"
    link.symlink_to(outside)
    for path in (outside, "../adapters-private", "sql/link", "owner/name", "a\0b", "x" * 999):
        response = load(server, "new", path)
        assert response.status_code == 400 and "within --adapter-dir" in response.text
    link.unlink()
    assert load(server, "new", ".").status_code == 400  # a folder, but no adapter
    assert load(server, "tiny", "spare").status_code == 400
    assert names(server) == ["tiny", "sql", "poems"]


def test_the_routes_are_off_by_default(tiny_llama, adapter_dir):
    with server_thread(fake_llm(tiny_llama)) as server:
        for response in (load(server, "new", adapter_dir / "sql"), unload(server, "new")):
            assert response.status_code == 403 and "--adapter-dir" in response.text
