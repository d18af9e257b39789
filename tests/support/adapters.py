"""Adapters made by PEFT itself, with factors large enough to change the model's answers."""

import warnings
from pathlib import Path

from tests.support.oracle import auto_class


def tiny_adapter(base_folder, folder, *, seed=0, dtype="float32", **lora_config):
    """Saves a random LoRA adapter for a checkpoint. Keywords go to `LoraConfig`."""
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT remarks on tied, transposed and saved weights
        model = random_peft_model(base_folder, seed=seed, **lora_config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(getattr(torch, dtype))
        model.save_pretrained(folder)
    return Path(folder)


def random_peft_model(base_folder, *, seed=0, vocab_size=None, **lora_config):
    """`vocab_size` resizes the model first, as a trainer does after adding tokens."""
    import torch
    from peft import LoraConfig, get_peft_model

    base = auto_class(base_folder).from_pretrained(base_folder, dtype=torch.float32)
    if vocab_size:
        torch.manual_seed(seed)
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
        for table in (base.get_input_embeddings(), base.get_output_embeddings()):
            known = table.weight.data[: base.config.from_pretrained(base_folder).vocab_size]
            table.weight.data[len(known) :].normal_(0, float(known.std()))
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **lora_config}
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name and parameter.ndim == 2:
                # Both factors are drawn, since PEFT starts one of them at zero.
                spread = 0.5 if "embedding" in name else 0.5 / parameter.shape[1] ** 0.5
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * spread)
            elif parameter.requires_grad:  # magnitudes, biases, tokens and whole modules
                spread = 0.3 * max(float(parameter.square().mean().sqrt()), 0.1)
                parameter.add_(torch.randn(parameter.shape, generator=generator) * spread)
    return model.eval()


def info_of(base_folder):
    from qiln import export
    from qiln.store.manifest import read_export

    return read_export(export(base_folder)).info
