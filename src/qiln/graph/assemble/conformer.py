"""Assembles a Conformer's layer, under Parakeet's names."""

from qiln.graph import ops
from qiln.graph.assemble.attention import add_attention
from qiln.graph.assemble.convolutions import convolution
from qiln.graph.assemble.mlp import add_mlp
from qiln.graph.assemble.parts import Layer
from qiln.graph.weights import derived
from qiln.models.names import separate
from qiln.models.speech.spec import TORCH_NORM, ConformerSpec, ConvolutionSpec

_MLP = separate(up="linear1", down="linear2")


def add_conformer(layer: Layer, x: str, spec: ConformerSpec) -> str:
    for part in ("feed_forward1", "self_att", "conv", "feed_forward2"):
        normed, scale = layer.norm(f"{part}_norm", x, TORCH_NORM, f"norm_{part}"), 1.0
        if part == "self_att":
            branch = add_attention(layer, normed, spec.attention)
        elif part == "conv":
            branch = _add_convolution(layer.within(part, (), part), normed, spec)
        else:
            branch, scale = add_mlp(layer.within(part, _MLP, part), normed, spec.mlp), 0.5
        x = layer.parts.add(ops.AddResidual(layer.name(f"{part}_sum"), x, branch, scale))
    return layer.norm("out_norm", x, TORCH_NORM, "norm_out")


def _add_convolution(block: Layer, x: str, spec: ConformerSpec) -> str:
    parts, width, bias = block.parts, block.width, spec.convolution_bias

    def pointwise(part: str, x: str, module: str, shares: int = 1, share: int = 0) -> str:
        module, shape = f"{block.module}.{module}", (shares * width, width)
        stored = parts.weights.take(f"{module}.weight", (*shape, 1))
        weight = derived(stored, shape, lambda values: values[..., 0])
        rows = ((share * width, (share + 1) * width),)
        projection = parts.projection(block.name(part), module, weight, bias, rows)
        return parts.add(ops.Linear(projection.site, x, projection))

    values, gates = (pointwise(part, x, "pointwise_conv1", 2, n) for n, part in enumerate("ab"))
    x = parts.add(ops.Gate(block.name("gated"), values, gates))
    depthwise = ConvolutionSpec(
        f"{block.module}.depthwise_conv",
        width,
        (spec.kernel,),
        padding=(spec.kernel // 2, spec.kernel // 2),
        groups=width,
        bias=bias,
        activation=spec.mlp.activation,
        norm="batch",
        norm_module=f"{block.module}.norm",
    )
    name = block.name("convolved")
    layers = (convolution(parts.weights, name, depthwise, width),)
    x = parts.add(ops.Convolutions(name, x, layers, channels=width))
    return pointwise("out", x, "pointwise_conv2")
