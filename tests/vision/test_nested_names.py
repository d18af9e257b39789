from safetensors.numpy import load_file, save_file

from qiln import LLM
from tests.support.oracle import assert_logits_match
from tests.vision.kits import asking, picture, reference_chat_logits, seeing_checkpoint


def test_a_tower_that_was_saved_under_the_language_model_still_sees(tmp_path):
    folder, messages = seeing_checkpoint(tmp_path, "qwen3_5"), asking("What is ", picture(60, 40))
    want, tensors = reference_chat_logits(folder, messages), load_file(folder / "model.safetensors")
    nested = {
        name.replace("language_model.", "language_model." * 3).replace(
            "model.visual.", "model.language_model.visual."
        ): values
        for name, values in tensors.items()
    }
    assert any(".language_model.visual." in name for name in nested)
    save_file(nested, folder / "model.safetensors")
    with LLM(folder, weights="exact", kv="float32") as llm:
        assert_logits_match(llm.logits(messages), want)
