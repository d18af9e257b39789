"""The block graph as a PyTorch module, on the CPU or on CUDA."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qiln.options import Options
from qiln.runner import Runner
from qiln.store.artifacts import Package
from qiln.targets.base import Compilable, LinkPart, options_for
from qiln.targets.fixed.cacheless import runner_for
from qiln.targets.fixed.files import graph_file, link_graph
from qiln.targets.fixed.target import FixedTarget


class TorchTarget(FixedTarget):
    name = library = "torch"
    own_options = frozenset({"torch_device", "threads"})
    run_options = own_options | {"max_image_pixels"}
    kv_formats = (None, "float32", "float16")
    # Idle rows and unused context are nearly free here, so the defaults can be generous.
    default_batch = 8
    default_context = 2048
    default_chunk = 256

    def compile(
        self, source: Compilable, folder: Path, options: Options, link_part: LinkPart
    ) -> Mapping[str, Any]:
        return link_graph(source, link_part)

    def open(self, package: Package, options: Options, graph: str | None = None) -> Runner:
        self.require_library()
        from qiln.graph.reader import read_graph
        from qiln.targets.torch.session import TorchSession

        declared = package.info.graph(graph)
        blocks = read_graph(graph_file(package, declared))
        session = TorchSession(blocks, options_for(package.info, declared, options))
        return runner_for(session, package.info, declared)


TARGET = TorchTarget()
