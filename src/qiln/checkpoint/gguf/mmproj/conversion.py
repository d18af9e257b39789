"""What a projector type works with as it undoes the converter."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from qiln.checkpoint.gguf.container import Container
from qiln.checkpoint.gguf.conversion import Config, Conversion
from qiln.checkpoint.layout import IMAGE_PROCESSOR
from qiln.errors import CheckpointError
from qiln.progress import notice
from qiln.tensor import Tensor

EPS = "vision.attention.layer_norm_epsilon"
PATCH = "vision.patch_size"
SCALE_FACTOR = "vision.projector.scale_factor"
MERGE = "vision.spatial_merge_size"
_AUDIO = ("a.", "mm.a.")
_RESAMPLING = {"lanczos": 1, "bilinear": 2, "bicubic": 3}


class Mmproj(Conversion):
    """Settings are named without their `clip.`, and tensors without their `v.`."""

    block_count, fewest_layers = "vision.block_count", 0

    def __init__(self, container: Container, text: Config, metadata: Mapping[str, Any]) -> None:
        """`text` and `metadata` are the model's."""
        stored = container.tensors
        kept = {k.removeprefix("v."): t for k, t in stored.items() if not k.startswith(_AUDIO)}
        super().__init__(replace(container, tensors=kept), "clip")
        self.text, self._metadata = text, metadata
        self.architecture: str = metadata["general.architecture"]
        if left_out := len(stored) - len(kept):
            notice(f"passing over {left_out} tensors of a tower for sound")
        keys = (key.removeprefix("clip.") for key in container.metadata)
        self.ignore("has_audio_encoder", *(key for key in keys if key.startswith("audio.")))
        self.ignore("projector_type", "vision.projector_type", "has_llava_projector")
        self.ignore("vision.projection_dim")  # older files have CLIP's own; see `goes_with`
        self.require("has_vision_encoder", True)
        self.require("has_text_encoder", False)

    def goes_with(self, *architectures: str, last: str, axis: int = 0) -> None:
        """The `last` matrix makes the rows that the model takes."""
        if self.architecture not in architectures:
            self.mismatch(f"it is for {' or '.join(architectures)}, not {self.architecture}")
        width, wanted = self.matrix(last)[axis], self.text["hidden_size"]
        if width != wanted:
            self.mismatch(f"its rows are {width} wide, not {wanted}")

    def mismatch(self, fault: str) -> NoReturn:
        raise CheckpointError(f"{self.path} belongs to another model: {fault}")

    def text_setting(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(key.format(self.architecture), default)

    def token(self, *spellings: str) -> int:
        """The id of the first of these that the model has."""
        tokens = self.text_setting("tokenizer.ggml.tokens")
        for spelling in spellings:
            if isinstance(tokens, list) and spelling in tokens:
                return tokens.index(spelling)
        self.mismatch(f"the model has no token {spellings[0]}")

    def matrix(self, name: str) -> tuple[int, int]:
        shape = self.shape(f"{name}.weight")
        if len(shape) != 2:
            self.reject(f"{name} has the shape {list(shape)}")
        return shape[0], shape[1]

    def layer_sizes(self) -> Config:
        """Old files have `ffn_up` and `ffn_down` the wrong way round, and may misstate the size."""
        width = self.size("vision.embedding_length")
        self.ignore("vision.feed_forward_length")
        if self.matrix("ffn_up")[1] != width:
            swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
            self.tensors = {
                ".".join(swap.get(word, word) for word in key.split(".")): tensor
                for key, tensor in self.tensors.items()
            }
        heads = self.size("vision.attention.head_count")
        self.require("vision.attention.head_count_kv", heads)
        return {
            "hidden_size": width,
            "intermediate_size": self.matrix("ffn_up")[0],
            "num_hidden_layers": self.layers,
            "num_attention_heads": heads,
            "patch_size": self.size(PATCH),
        }

    def activation(self, gelu: str = "gelu_pytorch_tanh") -> str:
        """The file does not say which form of GELU."""
        uses_gelu, uses_silu = (self.get(f"use_{name}", bool, False) for name in ("gelu", "silu"))
        if uses_gelu and uses_silu:
            self.reject("it names two activations")
        return gelu if uses_gelu else "silu" if uses_silu else "quick_gelu"

    def as_pixel_rows(self, name: str) -> None:
        """The converter made a convolution of a matrix that takes a patch with its colours last."""
        kernel, side = self.take(f"{name}.weight"), self.size(PATCH)
        if kernel.shape[1:] != (3, side, side):
            self.reject_shape(kernel)
        shape = kernel.shape[0], 3 * side**2
        self.tensors[f"{name}.weight"] = Tensor(
            name, shape, kernel.dtype, lambda: np.moveaxis(kernel.read(), 1, 3).reshape(shape)
        )

    def wrapper(self, family: str, vision: Config, processor: Config, **settings: Any) -> Config:
        """The whole config."""
        colours = {key: self.get(f"vision.{key}", list) for key in ("image_mean", "image_std")}
        self.require("vision.image_resize_algo", *_RESAMPLING)
        if resampling := self.get("vision.image_resize_algo", str, ""):
            processor = {**processor, "resample": _RESAMPLING[resampling]}
        return {
            "model_type": family,
            "text_config": self.text,
            "tie_word_embeddings": self.text["tie_word_embeddings"],
            "vision_config": vision,
            IMAGE_PROCESSOR: {**colours, **processor},
            **settings,
        }
