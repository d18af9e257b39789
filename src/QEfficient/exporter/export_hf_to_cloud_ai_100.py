"""`QEfficient.export`: from a checkpoint or a wrapped model to an ONNX file."""

from typing import Any

from QEfficient._keywords import sift_all
from QEfficient._target import TEXT_ALONE, PathLike, qeff_home, require_cloud
from QEfficient.transformers.models.modeling_auto import QEFFAutoModelForCausalLM
from qiln import pipeline
from qiln.errors import OptionError
from qiln.inputs import whole_number


def qualcomm_efficient_converter(
    model_name: str,
    model_kv: Any = None,
    local_model_dir: PathLike | None = None,
    tokenizer: Any = None,
    cache_dir: PathLike | None = None,
    onnx_dir_path: PathLike | None = None,
    hf_token: str | None = None,
    seq_length: int = 32,
    kv: bool = True,
    form_factor: str = "cloud",
    full_batch_size: int | None = None,
    **unused: Any,
) -> tuple[str, str]:
    """Returns the folder and the ONNX file. The graph takes any sizes; `compile` fixes them."""
    sift_all("export", unused)
    require_cloud(form_factor)
    for name, size in (("seq_length", seq_length), ("full_batch_size", full_batch_size)):
        if size is not None:
            whole_number(name, size, OptionError, 1)
    slots = full_batch_size is not None
    if isinstance(model_kv, QEFFAutoModelForCausalLM):
        slots = slots or (kv and model_kv.continuous_batching)
        onnx = model_kv._write_onnx(onnx_dir_path, slots, kv, tokenizer)
    else:
        with qeff_home():
            onnx = pipeline.export(
                (local_model_dir or model_name) if model_kv is None else model_kv,
                onnx_dir_path,
                continuous_batching=slots,
                kv_cache=kv,
                config_overrides=TEXT_ALONE,
                tokenizer=tokenizer,
                token=hf_token,
                cache_dir=cache_dir,
            )
    return str(onnx.parent), str(onnx)


export = qualcomm_efficient_converter
