"""Quantises a tiny checkpoint in the layouts of AutoGPTQ and AutoAWQ, which no longer install."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.files import edit_json

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the output in each nibble of a word


def requantised(folder, expanded, settings, quantise):
    """`quantise` turns a layer's matrix into {ending: tensor} and the values that those stand for.

    `folder` gets the first, and `expanded`, which is a copy of it, the second.
    """
    floats, stored = load_file(folder / "model.safetensors"), {}
    for name, weight in floats.items():
        if weight.ndim == 2 and (".layers." in name or ".h." in name) and "gate." not in name:
            parts, floats[name] = quantise(weight)
            stored |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
        else:
            stored[name] = weight
    for path, tensors in ((folder, stored), (expanded, floats)):
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, path / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=settings)


def words(fields, bits):
    """Packs each row into int32 words, as one long number whose lowest field is the first."""
    numbers = (sum(field << bits * i for i, field in enumerate(row)) for row in fields.tolist())
    size = fields.shape[1] * bits // 8
    rows = [np.frombuffer(number.to_bytes(size, "little"), np.int32) for number in numbers]
    return torch.from_numpy(np.stack(rows))


def in_groups(weight, bits, groups, symmetric=False):
    """Codes [outputs, inputs], zeros and scales [outputs, groups], and their values."""
    shape, top = (len(weight), int(groups.max()) + 1), 2**bits - 1
    generator = torch.Generator().manual_seed(0)
    zeros = torch.randint(0, top + 1, shape, generator=generator)
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else zeros
    scales = (weight.std() * (3 + torch.rand(shape, generator=generator)) / top).half()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top).long()
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(weight, bits=4, group_size=32, desc_act=False, sym=False, checkpoint_format="gptq"):
    inputs = weight.shape[1]
    groups = torch.arange(inputs) // (inputs if group_size < 0 else group_size)
    if desc_act:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    codes, zeros, scales, values = in_groups(weight, bits, groups, sym)
    stored_zeros = (zeros - int(checkpoint_format == "gptq")) % 2**bits
    parts = {"qweight": words(codes, bits).T, "qzeros": words(stored_zeros.T, bits)}
    return {**parts, "scales": scales.T, "g_idx": groups.int()}, values


def awq(weight, group_size=32):
    codes, zeros, scales, values = in_groups(weight, 4, torch.arange(weight.shape[1]) // group_size)
    outputs = torch.arange(len(weight)).view(-1, 8)[:, AWQ_ORDER].flatten()
    parts = {"qweight": words(codes[outputs].T, 4), "qzeros": words(zeros[outputs].T, 4)}
    return {**parts, "scales": scales.T}, values
