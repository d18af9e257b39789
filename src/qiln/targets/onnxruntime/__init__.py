"""The export on ONNX Runtime, with any execution provider."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qiln.options import Options
from qiln.runner import Runner
from qiln.store.artifacts import Package
from qiln.targets.base import Compilable, LinkPart, options_for
from qiln.targets.fixed.cacheless import runner_for
from qiln.targets.fixed.files import graph_file, link_graph
from qiln.targets.fixed.signature import signature_for
from qiln.targets.fixed.target import FixedTarget
from qiln.targets.watch import WatchedFile


class OnnxRuntimeTarget(FixedTarget):
    name = library = "onnxruntime"
    own_options = frozenset({"providers", "threads"})
    run_options = own_options | {"max_image_pixels"}
    kv_formats = ("float32",)

    def compile(
        self, source: Compilable, folder: Path, options: Options, link_part: LinkPart
    ) -> Mapping[str, Any]:
        return link_graph(source, link_part)

    def open(self, package: Package, options: Options, graph: str | None = None) -> Runner:
        self.require_library()
        from qiln.targets.onnxruntime.session import OrtSession

        declared = package.info.graph(graph)
        signature = signature_for(
            package.info, declared, options_for(package.info, declared, options)
        )
        weights = WatchedFile(package, f"{package.details['graph']}.data")  # which it maps
        file = graph_file(package, declared)
        session = OrtSession(file, weights, signature, options.providers, options.threads)
        return runner_for(session, package.info, declared)


TARGET = OnnxRuntimeTarget()
