"""Records a step as a CUDA graph, so that repeating it costs one launch and not a thousand."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Replayer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # One pool for all recordings: only one runs at a time, and its result is read at once.
        self._pool = torch.cuda.graph_pool_handle()
        self._recordings: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __len__(self) -> int:
        return len(self._recordings)

    def run(self, key: Hashable, work: Callable[[Tensor], Tensor], given: Tensor) -> Tensor:
        """`work(given)`. Equal keys must mean the same work, and it must be safe to repeat."""
        with torch.cuda.device(self._device):
            if key not in self._recordings:
                self._recordings[key] = self._record(work, given.to(self._device))
            graph, source, result = self._recordings[key]
            source.copy_(given)
            graph.replay()
        return result

    def _record(
        self, work: Callable[[Tensor], Tensor], source: Tensor
    ) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work(source)  # libraries set themselves up on first use, which cannot be recorded
            self._stream.synchronize()
            # Other threads of the process may go on using the GPU meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = work(source)
            finally:
                graph.capture_end()
        return graph, source, result
