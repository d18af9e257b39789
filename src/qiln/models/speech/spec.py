"""An encoder of sound, described by mechanism: steps, layers, and more steps, as a tower is."""

from dataclasses import dataclass
from typing import Literal

from qiln.info import SpeechInfo
from qiln.models.names import WeightNames
from qiln.models.spec import Activation, AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec
from qiln.models.towers.spec import Step

TORCH_NORM = NormSpec("layer", 1e-5, bias=True)  # with torch's defaults


@dataclass(frozen=True)
class ConvolutionSpec:
    module: str
    channels: int
    kernel: tuple[int, ...]  # over time, and perhaps over bins
    stride: int = 1
    padding: tuple[int, int] = (0, 0)  # over time
    groups: int = 1
    bias: bool = True
    activation: Activation | None = None
    norm: Literal["channels", "time", "batch"] | None = None
    norm_module: str = ""
    bins_first: bool = False  # the stored kernel, a square one, has its axes that way round
    weight_norm: bool = False  # it is stored as a direction, and a length for each tap


@dataclass(frozen=True)
class Subsample:
    """Makes one step of each row's `steps`. ops.Convolutions explains the rest."""

    layers: tuple[ConvolutionSpec, ...]
    steps: int
    bins: int = 1
    skip: int = 0


@dataclass(frozen=True)
class AddConvolved:
    """Positions, as what a wide convolution makes of a row's neighbours."""

    convolution: ConvolutionSpec


@dataclass(frozen=True)
class AddSinusoids:
    """Positions, from a table of all sines and then all cosines. The input names the rows."""

    rows: int


@dataclass(frozen=True)
class Amplify:
    factor: float


AudioStep = Step | Subsample | AddConvolved | AddSinusoids | Amplify


@dataclass(frozen=True)
class ConformerSpec:
    """Half an MLP, attention, a gated convolution, the other half, and a norm."""

    attention: AttentionSpec
    mlp: MlpSpec
    kernel: int
    convolution_bias: bool


@dataclass(frozen=True)
class TransducerSpec:
    """LSTMs read the tokens so far. With an encoder's row, they score tokens and durations."""

    layers: int
    activation: Activation
    durations: int


@dataclass(frozen=True)
class AudioSpec:
    speech: SpeechInfo
    most_rows: int  # of one input
    before: tuple[AudioStep, ...]  # the first is a Subsample
    layers: tuple[LayerSpec | ConformerSpec, ...]
    names: WeightNames  # of the layers
    after: tuple[AudioStep, ...]
    # What reads its rows: nothing, as they are CTC's scores; the text model; or a transducer.
    reader: Literal["ctc", "text"] | TransducerSpec = "ctc"


Hearing = tuple[ModelSpec, WeightNames, AudioSpec]
