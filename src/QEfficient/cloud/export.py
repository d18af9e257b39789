"""`python -m QEfficient.cloud.export`"""

import sys

import QEfficient
from QEfficient._target import PathLike
from QEfficient.cloud._command import Command


def main(
    model_name: str,
    cache_dir: PathLike | None = None,
    hf_token: str | None = None,
    local_model_dir: PathLike | None = None,
    full_batch_size: int | None = None,
    *,
    target: str | None = None,  # one export serves every target
) -> str:
    """Export a model as ONNX, and print the file's path."""
    _, onnx = QEfficient.export(
        model_name,
        local_model_dir=local_model_dir,
        cache_dir=cache_dir,
        hf_token=hf_token,
        full_batch_size=full_batch_size,
    )
    print(onnx)
    return onnx


COMMAND = Command("export", main, "model_name local_model_dir cache_dir hf_token full_batch_size")

if __name__ == "__main__":
    sys.exit(COMMAND.run())
