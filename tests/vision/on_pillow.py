"""Runs an image processor that transformers has only for torchvision, with Pillow's resizing."""

import functools
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np


@functools.cache
def processor_class(family, name):
    import transformers

    package = f"transformers.models.{family}"
    path = Path(transformers.__file__).parent / f"models/{family}/image_processing_{family}.py"
    supplied = "from torchvision", "from ...image_processing_backends", "@auto_docstring"
    lines = [line for line in path.read_text().splitlines() if not line.startswith(supplied)]
    module = sys.modules[f"{package}.on_pillow"] = ModuleType(f"{package}.on_pillow")
    module.__package__ = package
    module.TorchvisionBackend = _backend()
    module.tvF = SimpleNamespace(resize=_resize, InterpolationMode=int)
    exec(compile("\n".join(lines), path, "exec"), vars(module))
    return getattr(module, name)


def _resize(images, size, interpolation, antialias):
    import torch
    from PIL import Image

    if images.ndim == 4:
        return torch.stack([_resize(each, size, interpolation, antialias) for each in images])
    resized = Image.fromarray(images.permute(1, 2, 0).numpy()).resize(size[::-1], interpolation)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


def _backend():
    import torch
    from transformers.image_processing_backends import PilBackend

    class Backend(PilBackend):
        def process_image(self, *args, **settings):
            return torch.from_numpy(np.array(super().process_image(*args, **settings)))

        def resize(self, images, size, resample, antialias=True):
            return _resize(images, (size.height, size.width), resample, antialias)

        def rescale_and_normalize(self, images, rescales, factor, normalizes, mean, std):
            images = images.float() * (factor if rescales else 1)
            mean, std = (torch.tensor(each).reshape(-1, 1, 1) for each in (mean, std))
            return (images - mean) / std if normalizes else images

    return Backend
