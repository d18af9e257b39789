"""LangChain's and LiteLLM's Ollama back ends, from the Python that QILN_OLLAMA_CLIENTS names."""

import os
import subprocess

import pytest

from qiln import LLM
from tests.support.encoders import tiny_pooled
from tests.support.scripted import ANSWER, THOUGHT, WEATHER
from tests.support.serving import server_thread

PYTHON = os.environ.get("QILN_OLLAMA_CLIENTS")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="needs QILN_OLLAMA_CLIENTS")]

QUIET = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads a .env file
    "LANGSMITH_TRACING": "false",
    "HF_HUB_OFFLINE": "1",
}
# Whatever a client tries beside the test's own servers fails before it leaves the process.
PRELUDE = """
import sys
def only_ours(event, given):
    if event == "socket.getaddrinfo" and (given[0], given[1]) not in OURS:
        raise OSError(f"not the test's server: {given}")
    if event == "socket.connect" and given[1] not in OURS:
        raise OSError(f"not the test's server: {given}")
sys.addaudithook(only_ours)
TOOL = {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}}
CITY = {**WEATHER, "title": "City", "properties": {"city": {"enum": ["Oslo"]}}}
"""
LANGCHAIN = """
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

where = {"base_url": AGENT, "client_kwargs": {"headers": {"Authorization": "Bearer sesame"}}}
chat = ChatOllama(model="agent", reasoning=True, validate_model_on_init=True, **where)
agent, question = chat.bind_tools([TOOL]), HumanMessage("Weather?")
asking = agent.invoke([question])
[call] = asking.tool_calls
assert call["args"] == {"city": "Paris"} and asking.usage_metadata["output_tokens"]
assert asking.additional_kwargs["reasoning_content"].strip() == THOUGHT
history = [question, asking, ToolMessage("Sunny", tool_call_id=call["id"])]
assert "".join(part.content for part in agent.stream(history)) == ANSWER
assert chat.with_structured_output(CITY).invoke("Where?") == {"city": "Oslo"}
assert OllamaLLM(model="agent", **where).invoke("tool_response") == ANSWER
vectors = OllamaEmbeddings(model="embedder", base_url=EMBEDDER).embed_documents(["a", "b"])
assert len(vectors) == 2 and vectors[0] != vectors[1]
"""
LITELLM = """
import json
import litellm

litellm.telemetry = False
where = {"api_base": AGENT, "api_key": "sesame"}
question = [{"role": "user", "content": "Weather?"}]
reply = litellm.completion("ollama_chat/agent", question, tools=[TOOL], **where)
asking = reply.choices[0].message
[call] = asking.tool_calls
assert json.loads(call.function.arguments) == {"city": "Paris"} and reply.usage.completion_tokens
history = [*question, asking, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
parts = litellm.completion("ollama_chat/agent", history, tools=[TOOL], stream=True, **where)
assert "".join(part.choices[0].delta.content or "" for part in parts) == ANSWER
wanted = {"type": "json_schema", "json_schema": {"name": "City", "schema": CITY}}
reply = litellm.completion("ollama_chat/agent", question, response_format=wanted, **where)
assert json.loads(reply.choices[0].message.content) == {"city": "Oslo"}
where["headers"] = {"Authorization": "Bearer sesame"}
reply = litellm.completion("ollama/agent", [{"role": "user", "content": "tool_response"}], **where)
assert reply.choices[0].message.content == ANSWER
vectors = litellm.embedding("ollama/embedder", ["a", "b"], api_base=EMBEDDER)
assert len(vectors.data) == 2 and vectors.usage.prompt_tokens
"""


@pytest.mark.parametrize("script", [LANGCHAIN, LITELLM], ids=["langchain", "litellm"])
def test_a_client_calls_a_tool_and_embeds(script, agent, tmp_path):
    with server_thread(LLM(tiny_pooled(tmp_path / "embedder"), weights="exact")) as embedder:
        given = {"ANSWER": ANSWER, "THOUGHT": THOUGHT, "WEATHER": WEATHER}
        given |= {"AGENT": agent.url, "EMBEDDER": embedder.url}
        given["OURS"] = [("127.0.0.1", each.port) for each in (agent, embedder)]
        addresses = {"OLLAMA_HOST": agent.url, "OLLAMA_API_BASE": agent.url}  # for their defaults
        code = f"globals().update({given!r}){PRELUDE}{script}"
        environment = {"HOME": str(tmp_path), **QUIET, **addresses}
        subprocess.run([PYTHON, "-c", code], env=environment, check=True)
