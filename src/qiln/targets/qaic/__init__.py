"""Qualcomm's Cloud AI 100, through the vendor's compiler and its `qaicrt` runtime."""

from collections.abc import Mapping
from os.path import relpath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qiln.errors import OptionError, TargetError
from qiln.info import DRAFT, GraphInfo, ModelInfo
from qiln.options import Options
from qiln.runner import Runner
from qiln.store.artifacts import Package
from qiln.store.disk import read_or_empty
from qiln.targets.base import Compilable, LinkPart, options_for
from qiln.targets.fixed.cacheless import runner_for
from qiln.targets.fixed.target import FixedTarget
from qiln.targets.qaic import sdk
from qiln.targets.qaic.card_options import PARTITION_FLAG, extra_flags, resolve_card_options
from qiln.targets.speculative import engine_view, with_drafts

if TYPE_CHECKING:
    from qiln.graph.ops import BlockGraph


class QaicTarget(FixedTarget):
    name = "qaic"
    own_options = frozenset(
        {"devices", "cores", "mos", "depth_first", "compiler_options", "emit_only"}
        | {"draft_lengths", "sdk_version", "compiler_files_digest"}
    )
    run_options = frozenset({"devices"})  # their number is compiled in, but not which they are
    weight_formats = ("mxfp6", "exact")
    kv_formats = ("float16", "mxint8")
    default_chunk = 128

    def resolve(self, options: Options, info: ModelInfo) -> Options:
        if options.draft_lengths and info.main.form == "cacheless":
            raise OptionError("draft_lengths needs a graph with a KV cache; export one")
        return resolve_card_options(super().resolve(options, info))

    def compile(
        self, source: Compilable, folder: Path, options: Options, link_part: LinkPart
    ) -> Mapping[str, Any]:
        from qiln.targets.qaic.refusals import require_lowerable

        graphs = [each for each in source.block_model().graphs() if each.declared.name != DRAFT]
        for graph in graphs:
            require_lowerable(graph)
        details = [
            _compile(graph, folder, options_for(graph.info, graph.declared, options))
            for graph in graphs
        ]
        return details[0]

    def open(self, package: Package, options: Options, graph: str | None = None) -> Runner:
        from qiln.targets.qaic.session import QaicSession

        if PARTITION_FLAG in extra_flags(options).keys() - extra_flags(package.options).keys():
            raise OptionError(
                f"{package.folder} was compiled for one device; list one, or compile it again"
            )
        declared = package.info.graph(graph)
        folder = package.folder / _subfolder(package.info, declared)
        if package.options.emit_only:
            folder = _scripted_program(package, folder)
        info = package.info
        session = QaicSession(folder, options.devices, len(info.adapters), info.vocab_size)
        return runner_for(engine_view(session), info, declared)


def _subfolder(info: ModelInfo, graph: GraphInfo) -> Path:
    """Each graph is a program of its own. The main one's lies in the package's folder itself."""
    return Path() if graph.name == info.main.name else Path(f"graph-{graph.name}")


def _compile(graph: "BlockGraph", package: Path, options: Options) -> dict[str, Any]:
    from qiln.targets.fixed.signature import signature_for, specialisations
    from qiln.targets.qaic.compiling import Job, compile_or_emit
    from qiln.targets.qaic.lowering import write_lowered

    def lower(work: Path, opsets: set[int]) -> dict[int, Path]:
        assert options.ctx_len is not None
        return write_lowered(graph, options.ctx_len, work, opsets, bool(options.draft_lengths))

    folder = package / _subfolder(graph.info, graph.declared)
    folder.mkdir(exist_ok=True)
    shapes = with_drafts(specialisations(graph.declared, options), options.draft_lengths)
    states = signature_for(graph.info, graph.declared, options).states
    job = Job(options, shapes, states, lower, package=Path(relpath(package, folder)))
    return compile_or_emit(job, folder, into=folder)


def _scripted_program(package: Package, emitted: Path) -> Path:
    folder = emitted / sdk.PROGRAM_FOLDER
    if not sdk.is_qpc(folder):
        raise TargetError(
            f"{emitted} was made with emit_only, and has no {sdk.PROGRAM_FILE} yet; "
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
