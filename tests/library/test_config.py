import re

import pytest

import qiln
from qiln.cli import main
from qiln.store.library import Library
from tests.support.adapters import tiny_adapter
from tests.support.serving import server_process

HI = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}>"
CONFIG = """
[server]
keep_alive = "1h"
max_memory = "1GB"

[api_keys]
alice = "sesame"

[aliases]
"gpt-4.1" = "helper"

[models.two]
weights = "exact"

[models.helper]
model = "one"
weights = "exact"
ctx_len = 96
chat_template = "plain.jinja"
system = "Be brief."
adapters = { sql = "adapters/sql" }
sampling = { temperature = 0, max_tokens = 5, repetition_penalty = 1.5 }
"""


def test_a_server_follows_its_config_file(pair, sources, tmp_path):
    (tmp_path / "plain.jinja").write_text(TEMPLATE)
    adapters = {"sql": tiny_adapter(sources / "one", tmp_path / "adapters/sql")}
    (path := tmp_path / "qiln.toml").write_bytes(CONFIG.replace("\n", "\r\n").encode("utf-8-sig"))
    options = {"weights": "exact", "threads": 1, "chat_template": TEMPLATE, "adapters": adapters}
    with (
        qiln.LLM(sources / "one", **options) as llm,
        server_process(tmp_path / "log", "--config", path, key="sesame") as server,
    ):
        cards = {card.id: card for card in server.client.models.list()}
        assert set(cards) == {"one", "two", "helper", "sql", "gpt-4.1"}
        assert (cards["gpt-4.1"].parent, cards["helper"].max_model_len) == ("helper", 96)
        assert server.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401

        def answer(model, messages=HI, **fields):
            reply = server.client.chat.completions.create(model=model, messages=messages, **fields)
            return reply.choices[0].message.content

        def expected(system, adapter=None, max_tokens=5):
            sampling = qiln.Sampling(max_tokens=max_tokens, repetition_penalty=1.5)
            return llm.chat([{"role": "system", "content": system}, *HI], sampling, adapter).text

        assert answer("gpt-4.1") == expected("Be brief.") != expected("Shout.")
        assert answer("sql") == expected("Be brief.", "sql") != expected("Be brief.")
        own = [{"role": "system", "content": "Shout."}, *HI]
        assert answer("helper", own, max_tokens=9) == expected("Shout.", max_tokens=9)
        [loaded] = server.ollama.ps().models
        assert (loaded.name, loaded.context_length) == ("helper:latest", 96)
    assert server.process.returncode == 0 and "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[modles.one]", "modles: unknown key; did you mean models?"),
        ("[server]\nport = 'x'", "server.port: expected int, got str"),
        ("[server]\nkeep_alive = 'soon'", "server.keep_alive: write seconds"),
        ("[server]\nmax_queue = -1", "server.max_queue: .* 0 or more"),
        ("[api_keys]\na = ''", "api_keys.a is empty"),
        ("[models.one]\ncontext = 8", "models.one.context: unknown key; did you mean ctx_len?"),
        ("[models.one]\ntemperature = 0", "did you mean sampling.temperature?"),
        ("[models.one]\nweights = 'q7'", "models.one.weights: unknown weights 'q7'"),
        ("[models.one]\nctx_len = '8k'", "models.one.ctx_len: "),
        ("[models.one.sampling]\ntop_p = 7", "models.one.sampling.top_p: "),
        ("[models.one]\nadapters.a = './gone'", "models.one.adapters.a: there is no .*gone"),
        ("[models.one]\nchat_template = 'gone.jinja'", "models.one.chat_template: "),
        ("[models.one]\nchat_template = '{% if %}'", "models.one.chat_template: .*damaged"),
        ("[models.onee]", "models.onee: there is no model 'onee'; did you mean one?"),
        ("[models.llama3.2]\nctx_len = 8", r'needs quotes, as in \[models."llama3.2"\]'),
        ("[aliases]\nbest = 'three'", "aliases.best: there is no model 'three'"),
        ("[aliases]\none = 'one'", "aliases.one: a model has this name already"),
        ("[models", "is not valid TOML: "),
    ],
)
def test_a_mistake_is_reported_with_its_key(text, words, sources, tmp_path, capsys, monkeypatch):
    Library().note(sources / "one", "0" * 16)
    monkeypatch.setattr("qiln.serve.process.bind", None)
    (path := tmp_path / "qiln.toml").write_text(text)
    assert main(["serve", "--config", str(path)]) == 2
    assert re.search(f"qiln.toml.*{words}", capsys.readouterr().err)
