"""transformers, the PyTorch module, ONNX Runtime and the package give the same tokens."""

import numpy as np
import pytest

import QEfficient
from QEfficient import QEFFAutoModelForCausalLM
from QEfficient.utils import load_hf_tokenizer
from QEfficient.utils.constants import Constants
from QEfficient.utils.generate_inputs import InputHandler
from QEfficient.utils.run_utils import ApiRunner
from tests.support.checkpoints import PAD, tiny_checkpoint, tiny_config
from tests.support.oracle import reference_greedy, reference_model
from tests.support.qefficient import refused

REAL_MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
load = QEFFAutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("slots", [None, 4])
@pytest.mark.parametrize(
    "name",
    ["tiny_gpt2", "tiny_llama", *(pytest.param(n, marks=pytest.mark.slow) for n in REAL_MODELS)],
)
def test_four_stages_agree(request, tmp_path, name, slots):
    name = name if name in REAL_MODELS else str(request.getfixturevalue(name))
    model_hf, tokenizer = reference_model(name), load_hf_tokenizer(name)
    prompts = ["My name"] + ["Hi", "A cat"] * bool(slots)
    sizes = (Constants.PROMPT_LEN, Constants.CTX_LEN)
    runner = ApiRunner(1, tokenizer, model_hf.config, prompts, *sizes, slots)
    wanted = np.vstack(runner.run_hf_model_on_pytorch_CB(model_hf)).tolist()
    assert wanted[0] == reference_greedy(name, tokenizer.encode(prompts[0]), runner.gen_len)
    assert runner.gen_len == 24 and len(set(wanted[0])) > 5
    assert runner.run_hf_model_on_pytorch(model_hf).tolist() == wanted[0]

    model = QEfficient.transform(QEFFAutoModelForCausalLM(model_hf, bool(slots)))
    assert runner.run_kv_model_on_pytorch(model.model).tolist() == wanted
    _, onnx = QEfficient.export(name, model, onnx_dir_path=tmp_path, tokenizer=tokenizer)
    assert runner.run_kv_model_on_ort(onnx).tolist() == wanted
    package = QEfficient.compile(
        onnx, tmp_path / "q", 1, prompt_len=8, ctx_len=32, mxfp6=False, full_batch_size=slots
    )
    assert runner.run_kv_model_on_cloud_ai_100(package, [0]).tolist() == wanted


def test_layers_that_share_kv_or_differ_in_their_heads(tokenizer, tmp_path):
    model_hf = reference_model(tiny_checkpoint(tmp_path, "gemma4_text"))
    runner = ApiRunner(1, tokenizer, model_hf.config, ["My name"], 8, 16)
    wanted, model = [runner.run_hf_model_on_pytorch(model_hf).tolist()], load(tmp_path)
    assert runner.run_kv_model_on_pytorch(model.model).tolist() == wanted
    assert runner.run_kv_model_on_ort(model.export()).tolist() == wanted


def test_inputs_for_recurrent_layers_are_refused(tokenizer):
    handler = InputHandler(1, tokenizer, tiny_config("lfm2"), ["Hi"], 5, 16, None)
    for prepare in (handler.prepare_pytorch_inputs, handler.prepare_ort_inputs):
        with refused(NotImplementedError, "recurrent"):
            prepare()


def test_plain_inputs(tokenizer):
    handler = InputHandler(1, tokenizer, tiny_config(), ["Hi"], 5, 16, None)
    assert (handler.n_layer, handler.padding_shape) == (2, [1, 2, 16, 16])
    inputs = handler.prepare_pytorch_inputs()
    assert inputs["input_ids"].tolist() == [[*tokenizer.encode("Hi"), PAD, PAD]]
    assert inputs["position_ids"].tolist() == [[0, 1, 2, -1, -1]]
    assert [len(pair) for pair in inputs["past_key_values"]] == [2, 2]
    feeds = handler.prepare_ort_inputs()
    assert list(feeds)[2:] == ["past_key.0", "past_value.0", "past_key.1", "past_value.1"]
    assert feeds["past_key.1"].dtype == np.float32 and not feeds["past_key.1"].any()

    named = {f"{name}_RetainedState": name for name in reversed(feeds) if name.startswith("past")}
    outputs = handler.update_ort_outputs({**named, "logits": np.eye(300)[None, 42:43]})
    assert outputs["past_key_values"] == list(feeds)[2:]
    following = handler.update_ort_inputs(feeds, outputs)
    assert (following["input_ids"].tolist(), following["position_ids"].tolist()) == ([[42]], [[3]])
    assert following["past_value.1"] == "past_value.1"


def test_inputs_with_slots(tiny_llama, tokenizer):
    handler = InputHandler(1, tokenizer, tiny_config(), ["Hi"], 5, 16, 3)
    inputs = handler.prepare_pytorch_inputs()
    assert inputs["input_ids"].tolist() == [tokenizer.encode("Hi")]
    assert inputs["batch_index"].tolist() == [[0]]
    assert inputs["past_key_values"][0][0].shape == (3, 2, 16, 16)
    outputs = QEFFAutoModelForCausalLM.from_pretrained(tiny_llama, True).model(**inputs)
    assert outputs.logits is outputs["logits"]
    following = handler.update_pytorch_inputs(inputs, outputs)
    assert following["batch_index"].tolist() == [[0], [1], [2]]
    assert following["input_ids"].tolist() == [[int(outputs.logits.argmax())], [PAD], [PAD]]
    assert following["position_ids"].tolist() == [[3], [-1], [-1]]


def test_prompts_that_do_not_fit(tokenizer):
    with refused(ValueError, "3 tokens, but prompt_len is 2"):
        InputHandler(1, tokenizer, tiny_config(), ["Hi"], 2, 16, None)
    with refused(ValueError, "1 to 1 prompts, not 2"):
        InputHandler(1, tokenizer, tiny_config(), ["Hi", "Hi"], 8, 16, None)


def test_a_pad_token_that_the_model_lacks_is_not_fed_to_it(tokenizer):
    tokenizer.add_special_tokens({"pad_token": "[ADDED]"})
    assert tokenizer.pad_token_id >= tiny_config().vocab_size
    inputs = InputHandler(1, tokenizer, tiny_config(), ["Hi"], 5, 16, None).prepare_ort_inputs()
    assert inputs["input_ids"][0, 3:].tolist() == [tokenizer.eos_token_id] * 2
