"""An adapter's own tokenizer, chat template and stop tokens; and an adapter in a model's place."""

import json
import re
import shutil

import pytest

from qiln import LLM, Sampling, export
from qiln.adapters.base import base_of
from qiln.checkpoint.hub import Hub, open_repository
from qiln.cli import main
from qiln.errors import AdapterError
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import EOS, PAD
from tests.support.files import edit_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEMPLATE = "{% for m in messages %}<|go|>{{ m.content }}<|end|>{% endfor %}<|go|>"
MESSAGES = [{"role": "user", "content": "hi there"}]
FEW = Sampling(max_tokens=5, ignore_eos=True)


@pytest.fixture(scope="module")
def chatty(tiny_llama, tmp_path_factory):
    """As a trainer leaves a model that it has taught a chat format, with two new tokens."""
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("adapters") / "chatty"
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.add_tokens(["<|go|>"])
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = TEMPLATE
    tiny_adapter(tiny_llama, folder, vocab_size=302, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


@pytest.fixture(scope="module")
def llm(tiny_llama, chatty):
    with LLM(tiny_llama, threads=1, weights="int8", adapters={"chatty": chatty[0]}) as llm:
        yield llm


def test_its_tokens_and_template_serve_its_own_requests_only(llm, chatty):
    wanted = chatty[1].apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert llm.check(MESSAGES, adapter="chatty") == wanted and {300, 301} < {*wanted}
    assert max(llm.check(MESSAGES)) < 300 and max(llm.check("<|go|>")) < 300
    forced = Sampling(max_tokens=2, logit_bias={300: 100})
    assert llm.chat(MESSAGES, forced, "chatty").text == "<|go|><|go|>"


def test_its_end_token_stops_it(llm):
    result = llm.chat(MESSAGES, Sampling(max_tokens=5, logit_bias={301: 100}), "chatty")
    assert (result.finish_reason, result.stop_token) == ("stop", 301)


def test_a_callers_template_ends_a_reply_with_its_own_token(tiny_llama, chatty):
    template = "{% for m in messages %}{{ m.content }}<pad>{% endfor %}"
    given = {"chat_template": template, "weights": "int8", "threads": 1}
    forced = Sampling(max_tokens=2, logit_bias={PAD: 100})
    with LLM(tiny_llama, adapters={"chatty": chatty[0]}, **given) as llm:
        for name in (None, "chatty"):
            assert llm.chat(MESSAGES, forced, name).stop_token == PAD
    with LLM(tiny_llama, config_overrides={"eos_token_id": [2]}, **given) as llm:
        assert llm.chat(MESSAGES, forced).token_ids == [PAD, PAD]  # that is the whole list


def test_a_template_or_stop_tokens_without_a_tokenizer(llm, qv_adapter, tmp_path):
    folder = shutil.copytree(qv_adapter, tmp_path / "copy")
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [40]}))
    llm.load_adapter("plain", folder)
    assert llm.check(MESSAGES, adapter="plain") == llm.tokenizer.encode(
        "Q: hi there", add_special=False
    )
    forced = Sampling(max_tokens=2, logit_bias={40: 100})
    assert [llm.chat(MESSAGES, forced, name).stop_token for name in ("plain", None)] == [40, None]


def test_an_export_takes_an_unchanged_tokenizer_and_refuses_another(
    tiny_llama, qv_adapter, llm, tmp_path
):
    from transformers import AutoTokenizer

    folder = shutil.copytree(qv_adapter, tmp_path / "copy")
    AutoTokenizer.from_pretrained(tiny_llama).save_pretrained(folder)
    export(tiny_llama, adapters={"a": folder})
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    with pytest.raises(AdapterError, match=r"its own chat template.*tokenizer="):
        export(tiny_llama, adapters={"a": folder})
    with LLM(export(tiny_llama, adapters={"a": folder}, tokenizer=folder), weights="int8") as baked:
        assert baked.check(MESSAGES) == llm.tokenizer.encode("Q: hi there", add_special=False)


def test_an_export_says_how_to_take_an_adapters_stop_tokens(tiny_llama, qv_adapter, tmp_path):
    folder = shutil.copytree(qv_adapter, tmp_path / "copy")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 40}))
    stops = {"eos_token_id": [40, EOS]}
    with pytest.raises(AdapterError, match=re.escape(f"config_overrides={stops}")):
        export(tiny_llama, adapters={"a": folder})
    onnx = export(tiny_llama, adapters={"a": folder}, config_overrides=stops)
    with LLM(onnx, weights="int8") as baked:
        assert baked.chat(MESSAGES, Sampling(logit_bias={40: 100}), "a").stop_token == 40


def test_run_finds_the_base_model_of_an_adapter(llm, chatty, tmp_path, capsys):
    (prompts := tmp_path / "p.jsonl").write_text('{"prompt": "hi there"}\n')
    flags = ["--max-tokens=5", "--ignore-eos", "--threads=1", "--weights=int8", "--json"]
    for source in ("hi there", f"--prompts-file={prompts}"):
        assert main(["run", str(chatty[0]), source, *flags]) == 0
        got = json.loads(capsys.readouterr().out)["token_ids"]
        assert got == llm.chat(MESSAGES, FEW, "chatty").token_ids


def test_the_base_that_a_config_names(qv_adapter, tmp_path):
    def base(name):
        edit_json(folder / "adapter_config.json", base_model_name_or_path=name, revision="v2")
        return base_of(open_repository(folder, Hub()))

    folder = shutil.copytree(qv_adapter, tmp_path / "copy")
    assert base("owner/model") == ("owner/model", "v2")
    assert base("unsloth/Model-1B-unsloth-bnb-4bit") == ("unsloth/Model-1B", None)
    for name in (None, "/trainer/has/gone"):
        with pytest.raises(AdapterError, match="--adapter NAME="):
            base(name)
