from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from tests.support.serving import server_process, wait_until

IDS = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 299}, "minItems": 1}
# Left to chance in these fields, nearly every request would be refused before it met the engine.
LIKELY = {
    "model": {"type": "null"},
    "prompt": {"anyOf": [{"type": "string", "minLength": 1}, IDS, {"type": "array", "items": IDS}]},
    "n": {"type": "integer", "minimum": 1, "maximum": 3},
    "best_of": {"type": "null"},
    "suffix": {"const": ""},
    "logit_bias": {"enum": [{}, {"5": 100}, {"298": -100}]},
    "stop_token_ids": IDS,
    "previous_response_id": {"type": "null"},
    "min_tokens": {"enum": [0, 1]},
    "choices": {"enum": [None, None, ["a", "é"]]},
    **{f"guided_{name}": {"type": "null"} for name in ("choice", "json", "regex")},
    "structured_outputs": {"enum": [{}, {}, {"json_object": True}]},
    "chat_template_kwargs": {"enum": [{}, {"enable_thinking": False}]},
    "include": {"enum": [[], ["reasoning.encrypted_content"]]},
}


@pytest.fixture(scope="module")
def fuzzed(tiny_llama, tmp_path_factory):
    """A server of its own, since fuzzing loads and unloads adapters."""
    folder = tmp_path_factory.mktemp("fuzzed")
    flags = ["--adapter-dir", folder, "--max-queue", 8]
    with server_process(folder / "log", tiny_llama, *flags) as server:
        document = server.http.get("/openapi.json").json()
        for name in ("Completion", "Chat", "Response", "Message", "Count", "Tokenize"):
            properties = document["components"]["schemas"][f"{name}Body"]["properties"]
            properties.update({field: LIKELY[field] for field in LIKELY if field in properties})
        bodies = document["components"]["schemas"]
        for name in bodies:
            if "keep_alive" in (properties := bodies[name].get("properties", {})):  # Ollama's
                properties.update(model=LIKELY["model"], name=LIKELY["model"])
                properties["options"] = {"const": {"num_predict": 4}}
                bodies[name]["required"] = ["options"]
        bodies["ResponseBody"]["required"] = ["input"]
        plain = {"properties": {"prompt": {"type": "string"}}, "additionalProperties": False}
        plain["required"] = ["prompt"]
        bodies["TokenizeBody"]["properties"]["prompt"] = {"type": "null"}
        bodies["TokenizeBody"]["required"] = ["messages"]
        bodies["TokenizeBody"] = {"anyOf": [{"type": "object", **plain}, bodies["TokenizeBody"]]}
        yield server, schemathesis.openapi.from_dict(document)
        wait_until(server.is_idle)
        assert server.http.get("/health").status_code == 200
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("examples", [40, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v1/completions"),
        ("POST", "/v1/chat/completions"),
        ("POST", "/v1/responses"),
        ("GET", "/v1/responses/{response_id}"),
        ("DELETE", "/v1/responses/{response_id}"),
        ("POST", "/v1/messages"),
        ("POST", "/v1/messages/count_tokens"),
        ("POST", "/tokenize"),
        ("POST", "/detokenize"),
        ("POST", "/v1/load_lora_adapter"),
        ("POST", "/v1/unload_lora_adapter"),
        ("GET", "/v1/models/{name}"),
        ("POST", "/api/chat"),
        ("POST", "/api/generate"),
    ],
)
def test_no_generated_request_gets_a_server_error(fuzzed, method, path, examples):
    server, schema = fuzzed
    cases = [schema[path][method].as_strategy(generation_mode=mode) for mode in GenerationMode]
    statuses = Counter()

    @seed(0)
    @settings(
        max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.one_of(cases))
    def attempt(case):
        response = case.call(base_url=server.url)
        case.validate_response(response, checks=[not_a_server_error])
        statuses[response.status_code] += 1

    attempt()
    print(statuses)
    answers = method == "POST" and "lora" not in path
    assert set(statuses) >= ({200, 400} if answers else set()) and max(statuses) < 500
