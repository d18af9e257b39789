"""What the towers' translators share."""

from dataclasses import asdict, replace
from typing import Any

from qiln.checkpoint.layout import IMAGE_PROCESSOR
from qiln.media.pixels import Scaling
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import NormNames, WeightNames
from qiln.models.spec import BranchNorms, LayerSpec, NormSpec
from qiln.models.towers.spec import Project


def processor_of(config: Config) -> Config:
    return Config(config.mapping(IMAGE_PROCESSOR), file="preprocessor_config.json")


def vit_layers(vision: Config, norm: NormSpec) -> tuple[LayerSpec, ...]:
    """Norms first, biases everywhere, and attention over the whole input."""
    attention = replace(parts.even_heads(vision, bias=True), causal=False)
    norms = BranchNorms(on_input=norm)
    layer = LayerSpec(attention, parts.mlp(vision, gated=False, bias=True), norms, norms)
    return (layer,) * vision.size("num_hidden_layers", most=parts.MAX_LAYERS)


def vit_names(root: str) -> WeightNames:
    """As CLIP and SigLIP name them."""
    return WeightNames(
        root=root,
        layers="encoder.layers",
        attention_norms=NormNames("layer_norm1"),
        out="self_attn.out_proj",
        mlp_norms=NormNames("layer_norm2"),
        up="mlp.fc1",
        down="mlp.fc2",
    )


def patch_convolution(module: str, width: int, side: int, *, bias: bool = True) -> Project:
    return Project(module, width, bias, kernel=(3, side, side), exact=True)


def scaling(
    processor: Config, *, mean: Any = 0.5, std: Any = 0.5, resample: int = 3, normalize: bool = True
) -> Scaling:
    """The defaults are those of the family's processor."""
    processor.set_defaults(do_rescale=True, do_normalize=normalize, rescale_factor=1 / 255)
    processor.set_defaults(image_mean=mean, image_std=std, resample=resample)
    factor = processor.number("rescale_factor") if processor.flag("do_rescale") else 1.0
    means, stds = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
    if processor.flag("do_normalize"):
        means, stds = _by_channel(processor, "image_mean"), _by_channel(processor, "image_std")
    if not all(stds):
        processor.reject("image_std", "other than zero")
    return Scaling(factor, means, stds, processor.size("resample", least=0, most=5))


def stored(settings: Any) -> dict[str, Any]:
    """A family's `Settings`, as they read back from JSON."""
    return asdict(settings, dict_factory=lambda pairs: {k: _listed(v) for k, v in pairs})


def _listed(value: Any) -> Any:
    return [_listed(each) for each in value] if isinstance(value, tuple) else value


def _by_channel(processor: Config, key: str) -> tuple[float, float, float]:
    given = processor.get(key)
    values = list(given) if isinstance(given, list | tuple) else [given] * 3
    if len(values) != 3 or not all(type(x) in (int, float) and abs(x) < 1e6 for x in values):
        processor.reject(key, "a number, or one for each of three colours")
    return float(values[0]), float(values[1]), float(values[2])
