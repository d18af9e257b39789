"""`python -m QEfficient.cloud.compile`"""

import sys
from typing import Any

from QEfficient._compile import compile as main
from QEfficient.cloud._command import Command

__all__ = ["main"]


def _compile_and_print(**flags: Any) -> None:
    """Compile an ONNX file into QPC_PATH/qpcs, and print that folder's path."""
    print(main(**flags))


COMMAND = Command(
    "compile",
    _compile_and_print,
    "onnx_path qpc_path num_cores device_group batch_size full_batch_size prompt_len ctx_len "
    "mxfp6 mxint8 custom_io_file_path mos aic_enable_depth_first",
)

if __name__ == "__main__":
    sys.exit(COMMAND.run())
