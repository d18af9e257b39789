import json
import shutil
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer

from qiln.checkpoint.hub import locate
from qiln.errors import CheckpointError, OptionError, RequestError, UnsupportedError
from qiln.tokenizer.tokenizer import load_tokenizer, wrap_tokenizer
from tests.support.checkpoints import BOS
from tests.support.files import cut_in_half, edit_json
from tests.support.sentencepiece import AS_IS, train_sentencepiece

TEXTS = [
    "Hello world, it's 2024!",
    "two  spaces\tand a tab\n\nnew lines \n",
    "naïve café 日本語 🙂 e\u0301",
    "x = [i**2 for i in range(12345)]",
    "",
]
CONVERSATION = [
    {"role": "system", "content": "Be brief & <kind>."},
    {"role": "user", "content": " Où est {{ 7 * 7 }}? "},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "find", "arguments": {"z": "<é>", "a": 1}}}],
    },
    {"role": "tool", "content": "Paris"},
]
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds <it> é"}}]
RICH_TEMPLATE = """{{- bos_token }}
{% set state = namespace(turns=0) %}
{% if tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if message.tool_calls %}
        {% generation %}{{ message.tool_calls[0].function | tojson }}{% endgeneration %}
    {% endif %}
    [{{ message['role'] | upper }}] {{ message.content | trim }}{{ eos_token }}
{% endfor %}
{{ state.turns }} {{ strftime_now('%Y') }} {{ enable_thinking is defined }} {{ documents }}
{% if add_generation_prompt %}>{% endif %}
"""


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return load_tokenizer(folder)


def saved(tokenizer, folder):
    folder.mkdir()
    tokenizer.save(folder)
    return folder


def test_one_bos_when_both_tokenizer_and_template_add_it(checkpoint):
    tokenizer = load_tokenizer(checkpoint)
    messages = CONVERSATION[:2]
    rendered = tokenizer.render_chat(messages)
    assert tokenizer.backend.encode(rendered).ids[:2] == [BOS, BOS]
    for ids in (tokenizer.encode_chat(messages), tokenizer.encode(rendered), tokenizer.encode("a")):
        assert ids[0] == BOS
        assert ids.count(BOS) == 1
    assert BOS not in tokenizer.encode("a", add_special=False)


def test_a_repeated_first_token_is_kept(checkpoint):
    edit_json(checkpoint / "tokenizer.json", post_processor=None)
    assert load_tokenizer(checkpoint).encode("<s><s>") == [BOS, BOS]


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("prompt", [True, False])
def test_chat_renders_as_in_transformers(checkpoint, tools, prompt):
    ours = with_template(checkpoint, RICH_TEMPLATE)
    reference = AutoTokenizer.from_pretrained(checkpoint)
    options = {"tools": tools, "add_generation_prompt": prompt, "enable_thinking": False}
    text = reference.apply_chat_template(CONVERSATION, tokenize=False, **options)
    assert ours.render_chat(CONVERSATION, **options) == text
    assert "{{ 7 * 7 }}" in text
    ids = reference.apply_chat_template(CONVERSATION, return_dict=False, **options)
    assert ours.encode_chat(CONVERSATION, **options) == ids


def test_a_published_tokenizer_and_template_equal_transformers(tmp_path):
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "merges.txt"])
    ours = load_tokenizer(saved(load_tokenizer(folder), tmp_path / "saved"))
    reference = AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(text) for text in TEXTS] == [reference.encode(text) for text in TEXTS]
    messages = CONVERSATION[1:2]
    assert ours.encode_chat(messages) == reference.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )


def test_named_templates_survive_saving(checkpoint, tmp_path):
    named = [
        {"name": "default", "template": "D"},
        {"name": "tool_use", "template": "T{{tools|length}}"},
    ]
    edit_json(checkpoint / "tokenizer_config.json", chat_template=named)
    folder = saved(load_tokenizer(checkpoint), tmp_path / "saved")
    ours, reference = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for tools, text in ((None, "D"), (TOOLS, "T1")):
        assert ours.render_chat(CONVERSATION, tools) == text
        assert reference.apply_chat_template(CONVERSATION, tools, tokenize=False) == text


@pytest.mark.parametrize(
    ("template", "error", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", CheckpointError, "unsafe"),
        ("{{ messages.append(1) }}", CheckpointError, "unsafe"),
        ("{% if %}", CheckpointError, "damaged"),
        ("{% include 'config.json' %}", RequestError, "cannot render"),
        ("{{ raise_exception('No system role') }}", RequestError, "No system role"),
    ],
)
def test_bad_templates_are_refused(checkpoint, template, error, words):
    with pytest.raises(error, match=words):
        with_template(checkpoint, template).render_chat(CONVERSATION)


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "at least one"),
        ("hello", "a list"),
        ([{"content": "x"}], "message 1 has no role"),
        ([{"role": "user"}], "message 1 has no content"),
        ([{"role": "user", "content": object()}], "only JSON"),
        ([{"role": "user", "content": "\ud800"}], "Unicode"),
    ],
)
def test_bad_conversations_are_refused(checkpoint, messages, words):
    with pytest.raises(RequestError, match=words):
        load_tokenizer(checkpoint).encode_chat(messages)


def test_tools_are_not_dropped_in_silence(checkpoint):
    with pytest.raises(RequestError, match="no place for tools"):
        load_tokenizer(checkpoint).render_chat(CONVERSATION, TOOLS)


def test_limits_left_from_training_cut_nothing(checkpoint):
    want = load_tokenizer(checkpoint).encode(TEXTS[0])
    backend = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    assert wrap_tokenizer(backend).encode(TEXTS[0]) == want
    assert backend.truncation["max_length"] == 4  # the caller's own object is left alone


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_like_clean_ones(checkpoint, encoding):
    want = with_template(checkpoint, RICH_TEMPLATE).encode_chat(CONVERSATION)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        text = (checkpoint / name).read_text(encoding="utf-8")
        (checkpoint / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_tokenizer(checkpoint).encode_chat(CONVERSATION) == want


def test_a_callers_tokenizer_keeps_its_changes(checkpoint):
    theirs = AutoTokenizer.from_pretrained(checkpoint)
    theirs.add_tokens(["<new>"])
    theirs.chat_template = "{{ eos_token }}<new>"
    assert wrap_tokenizer(theirs).encode_chat(CONVERSATION) == theirs.encode("</s><new>")[1:]
    with pytest.raises(OptionError, match="not be a int"):
        wrap_tokenizer(3)


def test_no_tokenizer_and_a_damaged_one_differ(checkpoint):
    cut_in_half(checkpoint / "tokenizer.json")
    with pytest.raises(CheckpointError, match=r"tokenizer .* is damaged"):
        load_tokenizer(checkpoint)
    (checkpoint / "tokenizer.json").unlink()
    assert load_tokenizer(checkpoint) is None


@pytest.fixture
def vocabulary(tmp_path):
    source = locate("openai-community/gpt2", ["vocab.json", "merges.txt"])
    (tmp_path / "old").mkdir()
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(source / name, tmp_path / "old" / name)
    return tmp_path / "old"


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "Qwen2Tokenizer"},
        {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "add_prefix_space": True},
    ],
)
def test_vocabulary_and_merges_equal_transformers(vocabulary, config):
    (vocabulary / "tokenizer_config.json").write_text(json.dumps(config))
    (vocabulary / "added_tokens.json").write_text('{"<extra>": 50257}')
    ours, reference = load_tokenizer(vocabulary), AutoTokenizer.from_pretrained(vocabulary)
    for text in [*TEXTS, "a<|endoftext|>b<extra> c"]:
        ids = reference.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)


def test_incomplete_or_unknown_vocabularies_are_refused(vocabulary):
    (vocabulary / "tokenizer_config.json").write_text('{"tokenizer_class": "OddTokenizer"}')
    with pytest.raises(UnsupportedError, match="OddTokenizer"):
        load_tokenizer(vocabulary)
    (vocabulary / "merges.txt").unlink()
    with pytest.raises(CheckpointError, match=r"merges\.txt"):
        load_tokenizer(vocabulary)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "bpe", **AS_IS},
        {"model_type": "bpe", "add_dummy_prefix": False, "user_defined_symbols": "<t>", **AS_IS},
        {"model_type": "unigram"},
    ],
    ids=["as-llama", "as-gemma", "unigram"],
)
def test_sentencepiece_equals_the_library(tmp_path, settings):
    reference, lines = train_sentencepiece(tmp_path, **settings)
    ours = load_tokenizer(saved(load_tokenizer(tmp_path), tmp_path / "saved"))
    for text in [*lines, *TEXTS, "a<t>b"]:
        ids = reference.encode(text, add_bos=True)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == reference.decode(ids)


def test_sentencepiece_chat_equals_transformers(tmp_path):
    train_sentencepiece(tmp_path, model_type="bpe", **AS_IS)
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    for legacy in (True, False):
        config = {"tokenizer_class": "LlamaTokenizer", "chat_template": template, "legacy": legacy}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        reference = AutoTokenizer.from_pretrained(tmp_path)
        want = reference.apply_chat_template(CONVERSATION[:2], return_dict=False)
        assert load_tokenizer(tmp_path).encode_chat(CONVERSATION[:2]) == want


def test_sentencepiece_names_its_extra_and_damage(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.model").write_bytes(b"IQ== 0\nIg== 1\n")
    with pytest.raises(CheckpointError, match="not a SentencePiece model"):
        load_tokenizer(tmp_path)
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(UnsupportedError, match=r"qiln\[sentencepiece\]"):
        load_tokenizer(tmp_path)


def test_a_callers_template_is_a_text_or_a_file(tokenizer, tokenizer_folder, tmp_path):
    question, text = [{"role": "user", "content": "Hi"}], "{{ messages[0].content }}!"
    (tmp_path / "own.jinja").write_text(text)
    for given in (text, tmp_path / "own.jinja", str(tmp_path / "own.jinja")):
        assert tokenizer.with_template(given).render_chat(question) == "Hi!"
    settings = tokenizer_folder / "tokenizer_config.json"
    assert tokenizer.with_template(settings).templates == tokenizer.templates != {"default": text}
    with pytest.raises(OptionError, match=r"'absent\.jinja' is neither"):
        tokenizer.with_template("absent.jinja")
