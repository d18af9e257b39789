"""A vision tower, described by mechanism: steps, layers, and more steps."""

from dataclasses import dataclass

from qiln.info import PictureInfo
from qiln.models.names import WeightNames
from qiln.models.spec import Activation, LayerSpec, MergeKind, MlpSpec, ModelSpec, NormSpec


@dataclass(frozen=True)
class Project:
    module: str  # its whole path, here and in the other steps
    width: int
    bias: bool = True
    activation: Activation | None = None
    kernel: tuple[int, ...] | None = None  # it is a convolution: the shape of one output's weights
    exact: bool = False  # it is small and sensitive, so it is never rounded
    transposed: bool = False  # the matrix is stored [inputs, outputs]


@dataclass(frozen=True)
class Normalize:
    module: str
    norm: NormSpec


@dataclass(frozen=True)
class Standardize:
    """(x * factor - mean) * scale, by two tensors."""

    mean: str
    scale: str
    factor: float = 1.0


@dataclass(frozen=True)
class AddPositions:
    """From a learned table. The picture's arrangement says which rows, and with which weights."""

    module: str
    rows: int | tuple[int, ...]  # several axes count as one
    taps: int = 1
    class_token: str = ""  # a tensor that is added to the first row, for a first patch of zeros


@dataclass(frozen=True)
class Merge:
    """The arrangement orders the patches so that those of one merged row are neighbours."""

    count: int
    kind: MergeKind = "join"


@dataclass(frozen=True)
class FirstRow:
    """The class token's row stands for the whole picture."""


@dataclass(frozen=True)
class PoolByQuery:
    """A learned query attends to all the rows. An MLP's result is added to what it finds."""

    module: str
    heads: int
    norm: NormSpec
    mlp: MlpSpec


@dataclass(frozen=True)
class UnitLength:
    pass


Step = (
    FirstRow | PoolByQuery | UnitLength | Project | Normalize | Standardize | AddPositions | Merge
)


@dataclass(frozen=True)
class Deepstack:
    """A further part of the tower's rows, made from the output of an earlier layer."""

    layer: int
    steps: tuple[Step, ...]  # the first is a Merge


@dataclass(frozen=True)
class TowerSpec:
    pictures: PictureInfo
    patch_width: int  # the values of one patch
    most_patches: int  # of one input
    before: tuple[Step, ...]
    layers: tuple[LayerSpec, ...]
    names: WeightNames  # of the layers
    after: tuple[Step, ...]  # one of them merges rows for a decoder, or pools them
    renames: tuple[tuple[str, str], ...] = ()  # further spellings, as in `ModuleNames`
    unused: tuple[str, ...] = ()  # modules that the checkpoint has, and that are never run
    deepstack: tuple[Deepstack, ...] = ()


@dataclass(frozen=True)
class Seeing:
    """What a family makes of a multimodal config."""

    tower: TowerSpec
    text: ModelSpec  # the text model, with what it does differently for pictures
