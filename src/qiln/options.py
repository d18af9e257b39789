"""How a model is compiled and run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the target. A target refuses, by name, what it cannot honour."""

    target: str = "cpu"  # cpu, onnxruntime, torch or qaic
    weights: str | None = None  # exact, int8, mxfp6 or int4
    kv: str | None = None  # float32, float16 or mxint8
    ctx_len: int | None = None
    max_batch: int | None = None
    prefill_chunk: int | None = None
    threads: int | None = None
    devices: tuple[int, ...] | None = None  # NUMA nodes on cpu, cards on qaic
    kv_memory: int | None = None  # cpu: the most bytes that KV pages may take
    continuous_batching: bool | None = None  # fixed shapes: False runs max_batch rows in step
    providers: tuple[str, ...] | None = None  # onnxruntime
    torch_device: str | None = None  # torch: "cpu", "cuda" or "cuda:1"
    cores: int | None = None  # qaic, per device
    mos: int | None = None  # qaic
    depth_first: bool | None = None  # qaic
    compiler_options: tuple[tuple[str, str | int | float | bool], ...] | None = None  # qaic
    emit_only: bool | None = None  # qaic: write the compiler's inputs and command, and stop
