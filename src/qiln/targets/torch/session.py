"""The module and its static KV cache, behind the graph's named tensors."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from qiln.errors import CapacityError, OptionError, TargetError
from qiln.graph.interface import cache_names, is_cross, state_name
from qiln.graph.ops import BlockGraph
from qiln.info import Output
from qiln.options import Options
from qiln.targets.fixed.session import Session
from qiln.targets.fixed.signature import RETAINED, Array, signature_for
from qiln.targets.torch.module import GraphModule
from qiln.targets.torch.replay import Replayer
from qiln.targets.torch.step import Step

SHORTEST_RECORDED_SPAN = 256  # each doubling from here has its own CUDA graph


class TorchSession(Session):
    def __init__(self, graph: BlockGraph, options: Options) -> None:
        super().__init__(signature_for(graph.info, graph.declared, options))
        declared = graph.declared
        self._tensors = graph.info.output_tensors(declared)
        assert options.ctx_len is not None
        self._ctx_len, self._threads = options.ctx_len, options.threads
        self.device = _choose_device(options.torch_device)
        on_cuda = self.device.type == "cuda"
        narrow = on_cuda and options.kv != "float32"
        self.dtype: torch.dtype = getattr(torch, graph.info.weight_type if narrow else "float32")
        kv_type = getattr(torch, options.kv) if options.kv else self.dtype
        count = 0 if declared.form == "cacheless" else len(declared.states)
        states = [state_name(index) for index in range(count)]
        with self._working():
            self.module = GraphModule(graph, self.device, self.dtype)
            self._caches = {
                name: self._zeros(name, torch.float32 if name in states else kv_type)
                for name in self.signature.states
            }
        layers = range(len(declared.kv) if self._caches else 0)
        self._states = [self._caches[name] for name in states]
        self._pairs = [[self._caches[name] for name in cache_names(layer)] for layer in layers]
        # None runs op by op. Recording runs a step twice, which a recurrent state does not allow.
        # And a recording has one tensor out.
        recordable = not (declared.states or declared.cross) and len(declared.outputs) == 1
        self.replayer = Replayer(self.device) if on_cuda and recordable else None

    def _zeros(self, name: str, dtype: torch.dtype) -> Tensor:
        dims = self.signature.dims(name)
        if self.device.type == "cpu":  # numpy's zeros take no memory until they are written
            return torch.from_numpy(np.zeros(dims, f"f{dtype.itemsize}"))
        return torch.zeros(dims, dtype=dtype, device=self.device)

    @contextmanager
    def _working(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        if self._threads not in (None, threads):
            torch.set_num_threads(self._threads or threads)
        try:
            yield
        except (torch.cuda.OutOfMemoryError, MemoryError) as error:
            raise CapacityError(
                f"{self.device} has too little memory; lower max_batch, ctx_len or prefill_chunk"
            ) from error
        finally:
            if self._threads not in (None, threads):
                torch.set_num_threads(threads)

    def _run(
        self, specialisation: int, inputs: Mapping[str, Array], outputs: Collection[str]
    ) -> dict[str, Array]:
        with self._working():
            for name in inputs.keys() & self._caches.keys():
                self._caches[name].copy_(torch.tensor(inputs[name]))
            run = self._last_tokens if self.module.declared.generates else self._whole_inputs
            results = {self._tensors[name]: rows for name, rows in run(inputs).items()}
            return {
                name: results[name] if name in results else self._copy_cache(name)
                for name in outputs
            }

    def _copy_cache(self, output: str) -> Array:
        cache = self._caches[output.removesuffix(RETAINED)]
        return cache.to("cpu", torch.float32, copy=True).numpy()

    def _last_tokens(self, inputs: Mapping[str, Array]) -> dict[Output, Array]:
        """Computes only as much of the fixed shape as holds tokens; idle rows give zeros."""
        tokens = inputs["input_ids"]
        if self._caches:
            positions = inputs["position_ids"]
        else:
            positions = inputs["attention_mask"].cumsum(1) * inputs["attention_mask"] - 1
        declared = self.module.declared
        outputs = {
            name: np.zeros((len(tokens), 1, width), np.float32)
            for name, width in declared.outputs.items()
        }
        live_rows, live_columns = np.nonzero(positions >= 0)
        if not len(live_rows):
            return outputs
        rows: Array = np.unique(live_rows)
        length, span = int(live_columns.max()) + 1, int(positions.max()) + 1
        unusual = _unusual(declared.inputs, inputs, positions)
        replayer = None if unusual else self.replayer  # a recording has one tensor in
        if replayer is not None:  # round up, so that few graphs need recording
            rows = np.arange(min(_power_of_two(int(rows[-1]) + 1), len(tokens)))
            length = tokens.shape[1]
            span = min(_power_of_two(max(span, SHORTEST_RECORDED_SPAN)), self._ctx_len)
        slots = inputs["batch_index"][rows] if "batch_index" in inputs else rows[:, None]
        adapters = inputs["lora_ids"][rows] if "lora_ids" in inputs else np.zeros_like(slots)
        columns = [tokens[rows, :length], positions[rows, :length], slots, adapters]
        packed = torch.from_numpy(np.concatenate(columns, axis=1))  # one transfer to the device
        in_order = np.array_equal(slots[:, 0], np.arange(len(rows)))
        adapted = bool(adapters.any())
        further: dict[str, Tensor] = {
            name: torch.from_numpy(inputs[name][rows, :length]).to(self.device) for name in unusual
        }
        if declared.cross:
            lengths = torch.from_numpy(inputs["source_length"][rows]).to(self.device)
            further |= {**self._caches, "source_length": lengths}
        side_outputs: dict[Output, list[Tensor]] = {}

        def work(given: Tensor) -> Tensor:
            step = Step(
                tokens=given[:, :length],
                positions=given[:, length:-2],
                caches=self._pairs or None,
                slots=None if in_order else given[:, -2],
                adapters=given[:, -1] if adapted else None,
                ctx_len=self._ctx_len,
                span=span,
                static=replayer is not None,
                states=self._states or None,
                inputs=further,
                side_outputs=side_outputs,
            )
            return self.module.run(step)

        if replayer is None:
            result = work(packed.to(self.device))
        else:
            result = replayer.run((packed.shape, span, in_order, adapted), work, packed)
        for name, values in {declared.result: result, **_joined(side_outputs)}.items():
            outputs[name][rows] = values.cpu().numpy()
        return outputs

    def _whole_inputs(self, inputs: Mapping[str, Array]) -> dict[Output, Array]:
        """Computes only the columns that hold tokens."""
        length = int(np.nonzero(inputs["attention_mask"])[1].max(initial=0)) + 1
        length += -length % self.module.declared.merge
        cut = {name: x if is_cross(name) else x[:, :length] for name, x in inputs.items()}
        given = {name: torch.tensor(x).to(self.device) for name, x in cut.items()}
        mask = given["attention_mask"]
        step = Step(
            tokens=given.get("input_ids", torch.zeros_like(mask)),
            positions=mask.cumsum(1) * mask - 1,
            caches=None,
            slots=None,
            adapters=given["lora_ids"].flatten() if "lora_ids" in given else None,
            ctx_len=self._ctx_len,
            span=length,
            static=False,
            inputs=given,
        )
        result = self.module.declared.result
        outputs = {result: self.module.run(step), **_joined(step.side_outputs)}
        if result == "pooled":
            return {name: rows[:, 0].cpu().numpy() for name, rows in outputs.items()}
        padding = (0, 0), (0, (self._ctx_len - length) // self.module.declared.merge), (0, 0)
        return {name: np.pad(rows.cpu().numpy(), padding) for name, rows in outputs.items()}

    def clear_slot(self, slot: int) -> None:
        for cache in self._caches.values():
            cache[slot] = 0

    def _release(self) -> None:
        self.replayer = None
        del self.module, self._caches, self._pairs, self._states
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def _joined(outputs: Mapping[Output, list[Tensor]]) -> dict[Output, Tensor]:
    return {name: torch.cat(parts, -1) for name, parts in outputs.items()}


def _unusual(names: Collection[str], inputs: Mapping[str, Array], positions: Array) -> list[str]:
    """The further inputs that a step cannot leave out. Plain text has none."""

    def is_usual(name: str) -> bool:
        if name in ("rows", "row_mask"):
            return not inputs["row_mask"].any()
        if name in ("rotary_positions", "visible_until"):
            return bool(((inputs[name].T == positions.T) | (positions.T < 0)).all())
        return name == "input_ids"

    return [name for name in names if not is_usual(name)]


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _choose_device(name: str | None) -> torch.device:
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, colon, index = (name or "cuda").partition(":")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise OptionError(f"torch_device must be cpu, cuda or cuda:N, not {name!r}")
    count = torch.cuda.device_count()
    if int(index or 0) >= count:
        raise TargetError(
            f"torch_device={name!r} is not there: PyTorch {torch.__version__} sees {count} CUDA "
            "devices; install a CUDA build and its driver, or use torch_device='cpu'"
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
