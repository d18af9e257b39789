"""The sizes and the prompt that QEfficient's examples use."""

from typing import ClassVar

from qiln.checkpoint.hub import Hub

ONNX_EXPORT_EXAMPLE_BATCH_SIZE = 1
ONNX_EXPORT_EXAMPLE_SEQ_LEN = 32
ONNX_EXPORT_EXAMPLE_FBS = 4


class Constants:
    INPUT_STR: ClassVar[list[str]] = ["My name is"]
    PROMPT_LEN = 8
    CTX_LEN = 32
    SEQ_LEN = 32
    NUM_SPECULATIVE_TOKENS = 2
    CACHE_DIR = str(Hub().downloads())
