"""What a target offers: it compiles an export, and runs the package."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from qiln.info import GraphForm, GraphInfo, ModelInfo
from qiln.options import Options
from qiln.runner import Runner
from qiln.store.artifacts import Export, Package


class LinkPart(Protocol):
    """Puts into the package files that are costly to make and that other packages can share.

    `build` fills an empty folder, unless this export already has a part with the same `key`.
    The part's files are then hard-linked, or copied, into the package.
    """

    def __call__(self, key: Mapping[str, str], build: Callable[[Path], None]) -> None: ...


class Target(Protocol):
    """Importing a target is cheap: only `compile` and `open` import its libraries."""

    # Options that do not change the compiled files, so that `open` may be given other values.
    run_options: frozenset[str]

    def graph_form(self, options: Options) -> GraphForm:
        """The form to export when the caller starts from a checkpoint."""

    def resolve(self, options: Options, info: ModelInfo) -> Options:
        """Fills in defaults and refuses what cannot be honoured. A second call changes nothing.

        Defaults that depend on the machine (threads, kv_memory) stay None until `open`.
        """

    def compile(
        self, export: Export, folder: Path, options: Options, link_part: LinkPart
    ) -> Mapping[str, Any]:
        """Fills the package's staging folder, and returns JSON for `Package.details`."""

    def open(self, package: Package, options: Options, graph: str | None = None) -> Runner:
        """Runs one graph, by default the main one, and reads nothing of the others."""


def options_for(graph: GraphInfo, options: Options) -> Options:
    """The caller's lengths are those of prompts, which a graph with a `length` does not take."""
    if graph.length is None:
        return options
    own = {"ctx_len": graph.length, "prefill_chunk": graph.length, "max_batch": 1}
    return Options.parse(**options.chosen() | own | {"kv_memory": None, "draft_lengths": None})
