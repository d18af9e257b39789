"""Qualcomm's Cloud AI 100, through the vendor's compiler and its `qaicrt` runtime."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qiln.errors import OptionError, TargetError
from qiln.info import ModelInfo
from qiln.options import Options
from qiln.runner import Runner
from qiln.store.artifacts import Export, Package
from qiln.store.disk import read_or_empty
from qiln.targets.base import LinkPart
from qiln.targets.fixed.target import FixedTarget
from qiln.targets.fixed.window import runner_for
from qiln.targets.qaic import sdk
from qiln.targets.qaic.card_options import PARTITION_FLAG, extra_flags, resolve_card_options
from qiln.targets.speculative import engine_view, with_drafts


class QaicTarget(FixedTarget):
    name = "qaic"
    own_options = frozenset(
        {"devices", "cores", "mos", "depth_first", "compiler_options", "emit_only"}
        | {"draft_lengths", "sdk_version"}
    )
    run_options = frozenset({"devices"})  # their number is compiled in, but not which they are
    weight_formats = ("mxfp6", "exact")
    kv_formats = ("float16", "mxint8")
    default_chunk = 128

    def resolve(self, options: Options, info: ModelInfo) -> Options:
        if options.draft_lengths and info.form == "cacheless":
            raise OptionError("draft_lengths needs a graph with a KV cache; export one")
        return resolve_card_options(super().resolve(options, info))

    def compile(
        self, export: Export, folder: Path, options: Options, link_part: LinkPart
    ) -> Mapping[str, Any]:
        from qiln.graph.reader import read_onnx
        from qiln.targets.fixed.signature import signature_for, specialisations
        from qiln.targets.qaic.compiling import Job, compile_or_emit
        from qiln.targets.qaic.lowering import write_lowered
        from qiln.targets.qaic.refusals import require_lowerable

        graph = read_onnx(export.onnx)
        require_lowerable(graph)

        def lower(work: Path, opsets: set[int]) -> dict[int, Path]:
            assert options.ctx_len is not None
            return write_lowered(graph, options.ctx_len, work, opsets, bool(options.draft_lengths))

        shapes = with_drafts(specialisations(export.info, options), options.draft_lengths)
        job = Job(options, shapes, signature_for(export.info, options).states, lower)
        return compile_or_emit(job, folder, into=folder)

    def open(self, package: Package, options: Options) -> Runner:
        from qiln.targets.qaic.session import QaicSession

        if PARTITION_FLAG in extra_flags(options).keys() - extra_flags(package.options).keys():
            raise OptionError(
                f"{package.folder} was compiled for one device; list one, or compile it again"
            )
        folder = _scripted_program(package) if package.options.emit_only else package.folder
        session = QaicSession(folder, options.devices, len(package.info.adapters))
        return runner_for(engine_view(session), package.info)


def _scripted_program(package: Package) -> Path:
    folder = package.folder / sdk.PROGRAM_FOLDER
    if not sdk.is_qpc(folder):
        raise TargetError(
            f"{package.folder} was made with emit_only, and has no {sdk.PROGRAM_FILE} yet; "
            f"run its {sdk.SCRIPT} where the Cloud AI SDK is installed"
        )
    # Emitting into the same folder again leaves the old program there, since it is not Qiln's.
    if package.key not in read_or_empty(folder / sdk.STAMP):
        raise TargetError(
            f"the program in {folder} is not from this package's {sdk.SCRIPT}; "
            "remove that folder, and run the script again"
        )
    return folder


TARGET = QaicTarget()
