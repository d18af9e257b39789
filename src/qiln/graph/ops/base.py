"""What an op declares: its fields, its output's width, and its meaning in standard ONNX.

An op reads named values and defines one new one, `out`. A value is float32, with one row per
token; in ONNX it is [batch, tokens, width]. A field that is added later needs a default that
keeps the old maths, and an optional field's default is None.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, ClassVar, get_type_hints

from qiln.errors import UnsupportedError
from qiln.graph.dialect import Body, Context
from qiln.info import GraphInfo, Input, KvShape, ModelInfo, Output
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir

Value = Annotated[str, "names the `out` of an earlier op"]


def need(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def need_shape(tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"has {tensor.name} of shape {list(tensor.shape)}, not {list(shape)}")


def matrix_shape(tensor: Tensor) -> tuple[int, int]:
    need(len(tensor.shape) == 2, f"has {tensor.name}, which is not a matrix")
    return tensor.shape[0], tensor.shape[1]


class Claims:
    """What a graph declares. Exactly one op claims each site, KV layer, state and side output."""

    def __init__(self, info: ModelInfo, graph: GraphInfo) -> None:
        self.info, self.graph = info, graph
        own = (site for site in info.sites if (site.graph or info.main.name) == graph.name)
        self.free_sites = {site.name: site for site in own}
        self.unread = set(graph.inputs)
        self.side_outputs: dict[Output, int] = {}  # their widths so far
        self.cross: list[KvShape] = []  # the layers of a source, as given or as read
        self.windows: list[int | None] = []  # of each KV layer so far
        self.states = 0
        self.row_columns = 0  # of the input "rows", that ops have taken so far

    def reads(self, name: Input) -> bool:
        """Notes that an op takes this input if the graph has it, and returns whether it does."""
        self.unread.discard(name)
        return name in self.graph.inputs

    def give(self, name: Output, columns: int) -> None:
        self.side_outputs[name] = self.side_outputs.get(name, 0) + columns


@dataclass(frozen=True)
class Op:
    # True if it reads other rows, or positions: rows can be dropped only after the last such op.
    needs_every_row: ClassVar[bool] = False
    works_in_place: ClassVar[bool] = False  # its output may overwrite its first input

    out: str

    @classmethod
    @cache
    def operands(cls) -> tuple[str, ...]:
        """The fields that name a value."""
        hints = get_type_hints(cls, include_extras=True)
        return tuple(name for name, hint in hints.items() if hint in (Value, Value | None))

    @property
    def inputs(self) -> tuple[str, ...]:
        names = (getattr(self, field) for field in self.operands())
        return tuple(name for name in names if name is not None)

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        """The output's width, given those of the inputs. A ValueError says what does not fit."""
        need(len(set(inputs)) == 1, "has inputs of different widths")
        return inputs[0]

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        """What the body needs besides its fields, such as positions and caches."""
        return {}

    @property
    def retained(self) -> tuple[str, ...]:
        """The graph inputs that it changes, in the forms that keep caches and states."""
        return ()

    @property
    def side_output(self) -> Output | None:
        """The graph's output that gets the last value of `emit` as its next columns."""
        return None

    def emit(self, body: Body) -> Sequence[ir.Value]:
        """The op's value in standard ONNX ops, and after it whatever it retains."""
        raise NotImplementedError


@dataclass(frozen=True)
class BlockGraph:
    info: ModelInfo
    declared: GraphInfo
    ops: tuple[Op, ...]  # in running order; the last one's `out` is the result

    def require_ops(self, known: Container[str], target: str) -> None:
        for name in (type(op).__name__ for op in self.ops):
            if name not in known:
                raise UnsupportedError(
                    f"{self.info.name} needs the op {name}, which the {target} target lacks; "
                    "choose another target"
                )


@dataclass(frozen=True)
class BlockModel:
    """A model's graphs. Tensors of one name are one weight, in whichever graphs they are."""

    info: ModelInfo
    ops: Mapping[str, tuple[Op, ...]]  # by the graph's name

    def graph(self, name: str | None = None) -> BlockGraph:
        declared = self.info.graph(name)
        return BlockGraph(self.info, declared, self.ops[declared.name])

    def graphs(self) -> Iterator[BlockGraph]:
        return (self.graph(each.name) for each in self.info.graphs)
