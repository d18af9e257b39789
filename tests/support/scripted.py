"""Models that write what a test tells them to."""

import json
from itertools import pairwise

import numpy as np
import tokenizers

from qiln.tokenizer.tokenizer import Tokenizer, load_tokenizer
from tests.support.checkpoints import EOS, save_tiny_tokenizer
from tests.support.fake_runner import FakeRunner, fake_llm, noise

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
THOUGHT, ANSWER = "Look it up.", "It is sunny in Paris."
# Each token leads to the next. The template begins with the first, or after a result the other.
_ASKING = ("<ask>", "<think>", "\nLook it", " up.\n", "</think>", "\n\n", "<tool_call>")
_TELLING = ("<tell>", "It is", " sunny", " in Paris.")
_CALL = ('\n{"name": "get_weather", "arguments": {"city": "P', "ari", 's"}}\n')
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<tell>' if 'tool_response' in messages | join else '<ask>' }}{% endif %}"
)


def agent_checkpoint(folder, call=_CALL, **changed_config):
    """A real Llama that reasons and calls get_weather, and then answers from the result."""
    from safetensors.numpy import save_file

    chains = [(*_ASKING, *call, "</tool_call>"), _TELLING]
    folder.mkdir()
    save_tiny_tokenizer(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([piece for chain in chains for piece in chain])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    size, width = backend.get_vocab_size(), 64
    embedding, head = np.zeros((2, size, width), np.float32)
    embedding[:, 0], head[EOS, 0], column = 1, 4, 0
    for chain in chains:
        ids = [*map(backend.token_to_id, chain), EOS]
        for token, following in pairwise(ids):
            column += 1
            embedding[token], head[following, column] = np.eye(width)[column], 4
    weights = {"model.embed_tokens": embedding, "lm_head": head}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{norm}"] = np.ones(width, np.float32)
    for name in (*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        weights[f"model.layers.0.{name}_proj"] = np.zeros((width, width), np.float32)
    save_file({f"{k}.weight": v for k, v in weights.items()}, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": size, "eos_token_id": EOS}
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "max_position_embeddings": 2048, **changed_config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Reciter:
    """An LLM that says a given text wherever it may, and otherwise noise that soon ends."""

    def __init__(self, folder, template, *, special=(), added=()):
        save_tiny_tokenizer(folder)
        backend = load_tokenizer(folder).backend
        backend.add_special_tokens(list(special))
        backend.add_tokens(list(added))
        self.tokenizer = Tokenizer(backend, {"bos_token": "<s>"}, {"default": template})
        size = backend.get_vocab_size()
        closers = [backend.encode(c, add_special_tokens=False).ids[0] for c in '"]})\n<']
        closers += range(EOS + 2, size)

        def model(history, adapter):
            logits = noise(history, adapter, size)
            logits[closers] += 5
            self._start = self._start or len(history)
            if (place := len(history) - self._start) < len(self._ids):
                logits[self._ids[place]] = 50
            return logits

        limits = {"ctx_len": 4096, "max_tokens": 4096, "page_size": 32, "page_count": 1024}
        runner = FakeRunner(model, vocab_size=size, **limits)
        self.llm = fake_llm(folder, runner, stop_ids=(EOS,), tokenizer=self.tokenizer)
        self.say(None)

    def say(self, text):
        self._start = 0
        self._ids = [] if text is None else [*self.tokenizer.encode(text, False), EOS]
        return self.llm
