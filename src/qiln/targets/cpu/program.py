"""The step program, as a package stores it. docs/cpu-package.md describes the format."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

WEIGHTS_FILE = "weights.bin"
PROGRAM_FILE = "program.json"  # the main graph's

# A matrix or an op. The native runtime reads its fields by name, and checks them.
Fields = dict[str, Any]


class Record(Struct, frozen=True, tag=True, tag_field="is", forbid_unknown_fields=True):
    pass


class Span(Record, frozen=True):
    """Bytes of the weights file: float32, unless its owner says otherwise."""

    offset: int
    size: int


class Rotation(Record, frozen=True):
    frequencies: tuple[float, ...]
    scale: float
    axes: tuple[int, ...] | None = None
    shift: int = 0


class Rotations(Record, frozen=True):
    usual: Rotation
    long: Rotation | None  # when ctx_len > long_beyond
    long_beyond: int


class BakedLora(Record, frozen=True):
    site: int
    rank: int
    scale: float
    format: str
    a: Span
    b: Span


class Program(Record, frozen=True):
    """Ops name buffers, matrices, rotations and adapter sites by number."""

    matrices: tuple[Fields, ...]
    buffers: tuple[int, ...]  # their widths
    rotations: tuple[Rotations, ...]
    sites: tuple[str, ...]
    ops: tuple[Fields, ...]
    result: int = field(name="logits")  # the buffer
    adapters: tuple[tuple[BakedLora, ...], ...]  # those that came with the export
    # Of `AddPositions`; the runner then gives the table's rows.
    padding_id: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
