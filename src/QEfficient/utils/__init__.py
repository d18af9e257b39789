"""Small helpers that QEfficient's scripts import."""

from QEfficient._padding import padding_check_and_fix
from QEfficient.utils import constants, device_utils, logging_utils
from QEfficient.utils._utils import (
    get_num_layers_from_config,
    get_padding_shape_from_config,
    hf_download,
    load_hf_tokenizer,
)

__all__ = [
    "constants",
    "device_utils",
    "get_num_layers_from_config",
    "get_padding_shape_from_config",
    "hf_download",
    "load_hf_tokenizer",
    "logging_utils",
    "padding_check_and_fix",
]
