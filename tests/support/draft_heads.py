"""Tiny checkpoints with draft heads, and transformers' logits for their guesses."""

import json
import random

import numpy as np

from qiln.engine.speculation.head import HeadDrafter
from tests.support.checkpoints import randomised, tiny_checkpoint, tiny_config

_NORMS = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"


def add_mtp(folder, family="qwen3_5_text", change=lambda tensors: tensors):
    """transformers saves no head, so its layer comes from another model."""
    from safetensors.numpy import load_file, save_file

    donor = tiny_checkpoint(folder.with_name(f"{folder.name}-donor"), family, seed=1)
    layer = load_file(donor / "model.safetensors").items()
    head = {f"mtp.layers.0.{k.partition('layers.1.')[2]}": v for k, v in layer if "layers.1." in k}
    rng = np.random.default_rng(0)
    head |= {f"{name}.weight": rng.normal(0, 0.5, 64).astype(np.float32) for name in _NORMS}
    head["mtp.fc.weight"] = rng.normal(0, 0.12, (64, 128)).astype(np.float32)
    file = folder / "model.safetensors"
    save_file(change(load_file(file) | head), file, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    own = {"mtp_num_hidden_layers": 1, "num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}
    config.get("text_config", config).update(own)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def add_last_layer_head(folder, family, change=lambda tensors: tensors):
    """GLM's and DeepSeek's way: the head is stored as one more layer."""
    from safetensors.numpy import load_file, save_file

    tensors = load_file(add_mtp(folder, family, change) / "model.safetensors")
    names = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "fc": "eh_proj"}
    for key in [key for key in tensors if key.startswith("mtp.")]:
        module, _, kind = key.removeprefix("mtp.").removeprefix("layers.0.").rpartition(".")
        module = (names | {"norm": "shared_head.norm"}).get(module, module)
        tensors[f"model.layers.2.{module}.{kind}"] = tensors.pop(key)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def tiny_assistant(family="gemma4", sizes=(), **settings):
    """For the tiny model of that family. `sizes` change the assistant's own."""
    from transformers import AutoConfig, AutoModelForCausalLM

    own = {"hidden_size": 32, "num_hidden_layers": 3, "num_kv_shared_layers": 3}
    own["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"]
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text = tiny_config(f"{family}_text", enable_moe_block=False, **own | dict(sizes))
    config = AutoConfig.for_model(
        f"{family}_assistant", text_config=text, **{"backbone_hidden_size": 64} | settings
    )
    return randomised(AutoModelForCausalLM.from_config(config, attn_implementation="eager"), 2)


def _loaded(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def mtp_oracle(folder):
    """A function of the known tokens and some guesses, that gives the logits of the next guess."""
    import torch
    from transformers.modeling_layers import MtpModel

    model = _loaded(folder)
    if "qwen" not in model.config.model_type:  # transformers looks only at the published depths
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    if hasattr(model.config, "mlp_layer_types"):
        model.config.mtp_mlp_layer_types = ["sparse"]
    head = MtpModel.from_pretrained(model)

    @torch.no_grad()
    def logits(known, guesses):
        ids = torch.tensor([[*known, *guesses]])
        states = model.model(ids[:, : len(known) - 1]).last_hidden_state
        for end in range(len(known), ids.shape[1] + 1):
            own = head.forward_layer(0, states, torch.arange(1, end)[None], None, ids[:, 1:end])
            states = torch.cat([states, own[:, -1:]], 1)
        return model.lm_head(own)[0, -1].numpy()

    return logits


def assistant_oracle(folder, assistant):
    import torch

    model = _loaded(folder)

    @torch.no_grad()
    def logits(known, guesses):
        seen = model.model(torch.tensor([known[:-1]]), return_shared_kv_states=True)
        state, kv = seen.last_hidden_state[:, -1:], dict(seen.shared_kv_states)
        # What the model's cache holds while it decodes.
        window = model.config.get_text_config().sliding_window
        kv["sliding_attention"] = tuple(x[:, :, -window:] for x in kv["sliding_attention"])
        for token in (known[-1], *guesses):
            rows = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            position = torch.tensor([[len(known) - 1]])
            out = assistant(inputs_embeds=rows, position_ids=position, shared_kv_states=kv)
            state = out.last_hidden_state
        return out.logits[0, -1].numpy()

    return logits


class Watch:
    """Records a head's logits. Given a reply, it makes most of the guesses right."""

    def __init__(self, monkeypatch, text=None):
        self.seen, self.text = [], text  # the known tokens, the guesses so far, and the logits
        pick, rng = HeadDrafter._pick, random.Random(0)

        def watched(drafter, request, logits, tokens, position):
            guesses = drafter._requests[request].guesses
            self.seen.append((list(request.tokens), list(guesses), logits.copy()))
            own = pick(drafter, request, logits, tokens, position)
            text = self.text(request) if callable(self.text) else self.text
            told = text and position + 1 < len(text) and rng.random() < 0.7
            return text[position + 1] if told else own

        monkeypatch.setattr(HeadDrafter, "_pick", watched)
        monkeypatch.setattr(HeadDrafter, "cost", 0.05)  # a tiny model's head is half of it
