import pytest

import qiln
from qiln.options import Options
from qiln.pipeline import prepare
from tests.support.checkpoints import BOS, EOS, PAD
from tests.support.files import edit_json

TURNS = "{% for m in messages %}<s>{{ m.content }} <pad>\n{% endfor %}"
REASONED = "{% for m in messages %}{{ m.thinking }}<pad>{{ m.content }}<pad>{% endfor %}"


def stops_of(model, **settings):
    return prepare(model, Options.parse(), **settings)[0].info.stop_ids


def test_a_reply_stops_at_the_tokenizers_eos_though_no_config_lists_it(checkpoint):
    with qiln.LLM(checkpoint) as llm:
        (result,) = llm.generate([[BOS, 40]], qiln.Sampling(max_tokens=3, logit_bias={PAD: 100}))
    assert result.finish_reason == "length"
    edit_json(checkpoint / "tokenizer_config.json", eos_token="<pad>")
    with qiln.LLM(checkpoint) as llm:
        (result,) = llm.generate([[BOS, 40]], qiln.Sampling(max_tokens=3, logit_bias={PAD: 100}))
    assert (result.finish_reason, result.stop_token) == ("stop", PAD)


@pytest.mark.parametrize(
    ("template", "stops"), [(TURNS, (EOS, PAD)), (REASONED, (EOS,)), ("{% broken", (EOS,))]
)
def test_the_token_with_which_the_template_ends_a_reply_stops(checkpoint, template, stops):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template)
    assert stops_of(checkpoint) == stops


def test_the_callers_list_is_the_whole_list(checkpoint):
    assert stops_of(checkpoint, config_overrides={"eos_token_id": [7]}) == (7,)


def test_recommended_sampling_reaches_a_package(checkpoint, tmp_path):
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20}
    edit_json(checkpoint / "generation_config.json", **settings, top_p=None)
    package = qiln.compile(qiln.export(checkpoint, tmp_path / "export"), tmp_path / "package")
    assert prepare(package, Options.parse())[0].generation_config == settings
