"""What a target offers: it compiles a model, and runs the package."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from qiln.info import VISION, GraphForm, GraphInfo, ModelInfo
from qiln.options import DEFAULT_IMAGE_PIXELS, Options
from qiln.runner import Runner
from qiln.store.artifacts import Package

if TYPE_CHECKING:
    from qiln.graph.ops import BlockModel


class Compilable(Protocol):
    """The model to compile. A checkpoint and its export give the same answers."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def onnx_name(self) -> str:
        """The main graph's file, among those of `write_onnx`."""

    def block_model(self) -> "BlockModel":
        """Its weights are lazy, and each `read` may do its work again."""

    def write_onnx(self, folder: Path) -> None:
        """Writes a file for each graph, and their weights."""


BuildPart = Callable[[Path], Mapping[str, Any] | None]


class LinkPart(Protocol):
    """Puts into the package files that are costly to make and that other packages can share.

    `build` fills an empty folder, unless this model already has a part with the same `key`.
    The part's files are then hard-linked, or copied, into the package. The JSON that `build`
    returns is kept with the part, and returned.
    """

    def __call__(self, key: Mapping[str, str], build: BuildPart) -> Mapping[str, Any]: ...


class Target(Protocol):
    """Importing a target is cheap: its libraries are imported only when they are needed."""

    # Options that do not change the compiled files, so that `open` may be given other values.
    run_options: frozenset[str]

    def require_library(self) -> None:
        """Refuses if the extra that `open` needs is missing, before a download is spent on it."""

    def graph_form(self, options: Options) -> GraphForm:
        """The form to build when the caller starts from a checkpoint."""

    def resolve(self, options: Options, info: ModelInfo) -> Options:
        """Fills in defaults and refuses what cannot be honoured. A second call changes nothing.

        Defaults that depend on the machine (threads, kv_memory) stay None until `open`, and those
        that depend on a measurement, until `compile`.
        """

    def compile(
        self, source: Compilable, folder: Path, options: Options, link_part: LinkPart
    ) -> Mapping[str, Any]:
        """Fills the package's staging folder, and returns JSON for `Package.details`.

        The model's tokenizer is in the folder already. Options that it settles go under "chosen",
        and what it found for run options, even those that were given, under "defaults".
        """

    def open(self, package: Package, options: Options, graph: str | None = None) -> Runner:
        """Runs one graph, by default the main one, and reads nothing of the others."""


def options_for(info: ModelInfo, graph: GraphInfo, options: Options) -> Options:
    """The caller's lengths are those of prompts, which a graph with a `length` does not take."""
    length = graph.length
    if length is None and "memory" in graph.outputs:  # a text, which may be as long as its reply
        length = options.ctx_len or info.trained_context
    if length is None:
        return options
    if graph.name == VISION and info.pictures and info.pictures.patch_pixels:
        patches = (options.max_image_pixels or DEFAULT_IMAGE_PIXELS) // info.pictures.patch_pixels
        length = min(length, max(patches // graph.merge, 1) * graph.merge)
    own = {"ctx_len": length, "prefill_chunk": length, "max_batch": 1}
    return Options.parse(**options.chosen() | own | {"kv_memory": None, "draft_lengths": None})


def longest_picture(info: ModelInfo, options: Options) -> int:
    """The most tokens that must run in one chunk, because they attend both ways."""
    if not (info.pictures and info.pictures.two_way):
        return 1
    tower = info.graph(VISION)
    return (options_for(info, tower, options).ctx_len or tower.merge) // tower.merge
