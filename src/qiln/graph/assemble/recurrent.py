"""Assembles the branches that carry a state: short convolution, delta rule and Mamba-2."""

from dataclasses import replace

from qiln.graph import ops
from qiln.graph.assemble.parts import Layer
from qiln.graph.weights import derived, pick_rows
from qiln.models.spec import (
    Activation,
    DeltaRuleSpec,
    Mamba2Spec,
    RecurrentSpec,
    ShortConvolutionSpec,
)
from qiln.tensor import Tensor


def add_recurrent(layer: Layer, x: str, spec: RecurrentSpec) -> str:
    names = layer.names.recurrent
    block = layer.within("recurrent", names.projections, names.block)
    if isinstance(spec, ShortConvolutionSpec):
        return _short_convolution(block, x, spec)
    if isinstance(spec, DeltaRuleSpec):
        return _delta_rule(block, x, spec)
    return _mamba2(block, x, spec)


def _short_convolution(block: Layer, source: str, spec: ShortConvolutionSpec) -> str:
    add, width = block.parts.add, block.width
    b, c, x = block.linears(source, width, spec.bias, b=width, c=width, x=width)
    x = add(ops.Multiply(block.name("gated_input"), x, b))
    (x,) = _convolve(block, {x: width}, spec.kernel, spec.bias, None)
    x = add(ops.Multiply(block.name("gated"), x, c))
    return block.linears(x, width, spec.bias, out=width)[0]


def _delta_rule(block: Layer, x: str, spec: DeltaRuleSpec) -> str:
    parts, names, heads = block.parts, block.names.recurrent, spec.value_heads
    keys, values = spec.key_heads * spec.key_dim, heads * spec.value_dim
    sizes = {"q": keys, "k": keys, "v": values, "z": values, "a": heads, "b": heads}
    q, k, v, z, a, b = block.linears(x, block.width, False, ("a", "b"), **sizes)
    q, k, v = _convolve(block, {q: keys, k: keys, v: values}, spec.kernel, False, spec.activation)
    rule = ops.DeltaRule(
        block.name("delta_rule"),
        *(q, k, v, a, b),
        a_log=block.tensor("a_log", names.a_log, heads),
        dt_bias=block.tensor("dt_bias", names.dt_bias, heads),
        key_heads=spec.key_heads,
        value_heads=heads,
        key_dim=spec.key_dim,
        value_dim=spec.value_dim,
        state=len(parts.states),
    )
    y = block.norm("norm", parts.add(rule), spec.norm, names.norm, spec.value_dim)
    out = block.name("gated")
    y = parts.add(
        ops.Gate(out, y, z) if spec.gate == "sigmoid" else ops.Activate(out, z, "silu", y)
    )
    return block.linears(y, values, False, out=block.width)[0]


def _mamba2(block: Layer, source: str, spec: Mamba2Spec) -> str:
    parts, names, heads = block.parts, block.names.recurrent, spec.heads
    inner, shared = heads * spec.head_dim, spec.groups * spec.state_size
    sizes = {"z": inner, "x": inner, "b": shared, "c": shared, "dt": heads}
    z, x, b, c, dt = block.linears(source, block.width, spec.bias, ("dt",), **sizes)
    channels = {x: inner, b: shared, c: shared}
    x, b, c = _convolve(block, channels, spec.kernel, spec.convolution_bias, spec.activation)
    scan = ops.Mamba2(
        block.name("mamba2"),
        *(x, b, c, dt),
        a_log=block.tensor("a_log", names.a_log, heads),
        dt_bias=block.tensor("dt_bias", names.dt_bias, heads),
        d=block.tensor("d", names.d, heads),
        heads=heads,
        head_dim=spec.head_dim,
        groups=spec.groups,
        state_size=spec.state_size,
        state=len(parts.states),
        dt_bounds=spec.dt_bounds,
    )
    y = parts.add(ops.Activate(block.name("gated"), z, "silu", factor=parts.add(scan)))
    if spec.groups == 1:
        y = block.norm("norm", y, spec.norm, names.norm, inner)
    else:  # each group has gains of its own, which one Norm cannot say
        y = block.norm("norm", y, replace(spec.norm, gain=False), "", inner // spec.groups)
        gain = block.tensor("gain", f"{names.norm}.weight", inner)
        y = parts.add(ops.Scale(block.name("scaled"), y, gain))
    return block.linears(y, inner, spec.bias, out=block.width)[0]


def _convolve(
    block: Layer, channels: dict[str, int], kernel: int, bias: bool, kind: Activation | None
) -> list[str]:
    """One module convolves these values side by side. Each gets an op of its own."""
    parts, module, total = block.parts, block.names.recurrent.convolution, sum(channels.values())
    stored = block.tensor("taps", f"{module}.weight", total, 1, kernel)
    taps = derived(stored, (total, kernel), lambda values: values[:, 0])
    offsets = block.tensor("bias", f"{module}.bias", total) if bias else None

    def share(whole: Tensor, name: str) -> Tensor:
        return replace(pick_rows(whole, ((start, start + count),)), name=f"{out}.{name}")

    convolved, start = [], 0
    for x, count in channels.items():
        out = f"{x}_convolved"
        weight, own_bias = share(taps, "weight"), offsets and share(offsets, "bias")
        convolved.append(parts.add(ops.Convolve(out, x, weight, len(parts.states), own_bias, kind)))
        start += count
    return convolved
