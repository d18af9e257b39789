"""Qiln's exports go through no transforms: the `qaic` target clips constants as it compiles."""

import numpy as np
from onnx import TensorProto, numpy_helper


class FP16ClipTransform:
    @classmethod
    def apply(
        cls, tensor: TensorProto, onnx_base_dir: str, fp16_max: float, fp16_min: float
    ) -> bool:
        """Clips a float32 tensor in place, but for a mask's -inf. Returns whether it changed."""
        if tensor.data_type != TensorProto.FLOAT:
            return False
        values = numpy_helper.to_array(tensor, onnx_base_dir)
        clipped = np.where(np.isneginf(values), values, values.clip(fp16_min, fp16_max))
        if np.array_equal(clipped, values, equal_nan=True):
            return False
        tensor.CopyFrom(numpy_helper.from_array(clipped.astype(np.float32), tensor.name))
        return True
