"""Runs llama.cpp's converter on a checkpoint that has no tokenizer. Token n becomes "[n]".

python -m benchmarks.numbered_gguf LLAMA_CPP CHECKPOINT --outtype f32 --outfile FILE

`--unmerged` keeps Qwen 3.5's input projections apart, which is how ik_llama.cpp reads them.
"""

import json
import runpy
import sys
import tempfile
from importlib import import_module
from pathlib import Path

_NORMAL, _USER_DEFINED = 1, 4  # GGUF's types of token; only the second is matched whole in a text


def numbered_vocabulary(model) -> None:
    count, writer = model.hparams["vocab_size"], model.gguf_writer
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"[{number}]" for number in range(count)])
    writer.add_token_scores([0.0] * count)
    writer.add_token_types([_USER_DEFINED if count < 1000 else _NORMAL] * count)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_eos_token_id(count - 1)


def main(source: str, checkpoint: str, *arguments: str) -> None:
    sys.path[:0] = [source, f"{source}/gguf-py"]
    config = json.loads(Path(checkpoint, "config.json").read_text())
    (name,), count = config["architectures"], config.get("text_config", config)["vocab_size"]
    family = import_module("conversion").get_model_class(name)
    family.set_vocab = numbered_vocabulary
    if "--unmerged" in arguments:
        family._SHARED_INPUT_MERGES = ()
        arguments = tuple(each for each in arguments if each != "--unmerged")
    no_draft_head = ["--no-mtp"] if getattr(family, "supports_mtp_export", False) else []
    with tempfile.TemporaryDirectory() as folder:
        for file in ("config.json", "model.safetensors"):
            Path(folder, file).symlink_to(Path(checkpoint, file).resolve())
        # Gemma's converter cuts the embedding to the length of this list.
        vocabulary = {"model": {"vocab": list(range(count))}, "added_tokens": []}
        Path(folder, "tokenizer.json").write_text(json.dumps(vocabulary))
        sys.argv = ["convert_hf_to_gguf.py", folder, *arguments, *no_draft_head]
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
