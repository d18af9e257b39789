"""Assembles a feed-forward branch, dense or sparse."""

from dataclasses import replace

from qiln.graph import ops
from qiln.graph.assemble.parts import Layer
from qiln.models.spec import ExpertsSpec, MlpSpec, ParallelExpertsSpec
from qiln.tensor import Tensor, take_matrix, take_rows, transposed


def add_mlp(layer: Layer, x: str, spec: MlpSpec) -> str:
    out = layer.name("activated")
    if spec.gated:
        gate, up = layer.linears(x, layer.width, spec.bias, gate=spec.width, up=spec.width)
        activate = ops.Activate(out, gate, spec.activation, factor=up)
    else:
        (up,) = layer.linears(x, layer.width, spec.bias, up=spec.width)
        activate = ops.Activate(out, up, spec.activation)
    y, module = layer.parts.add(activate), layer.names.mlp_inner_norm
    y = layer.norm("mlp_inner_norm", y, spec.inner_norm, module, spec.width)
    return layer.linears(y, spec.width, spec.bias, down=layer.width)[0]


def add_experts(layer: Layer, x: str, spec: ExpertsSpec) -> str:
    add, names, scores = layer.parts.add, layer.names.experts, _scores(layer, x, spec)
    if spec.latent_width is None:
        routed = _routed(layer, x, scores, spec, layer.width)
    else:
        latent, width = layer.within("latent", names.latent), spec.latent_width
        (narrow,) = latent.linears(x, layer.width, spec.latent_bias, narrow=width)
        routed = _routed(layer, narrow, scores, spec, width)
        (routed,) = latent.linears(routed, width, spec.latent_bias, widen=layer.width)
    if spec.shared is None:
        return routed
    block = layer.within("shared_expert", names.shared)
    shared = add_mlp(block, x, spec.shared)
    if spec.shared_gate:
        (scale,) = block.linears(x, layer.width, False, ("scale",), scale=1)
        shared = add(ops.Gate(block.name("gated"), shared, scale))
    return add(ops.AddResidual(layer.name("all_experts"), routed, shared))


def add_parallel_experts(layer: Layer, x: str, residual: str, spec: ParallelExpertsSpec) -> str:
    """`x` is the residual, normalised for the dense MLP."""
    add, names, norm = layer.parts.add, layer.names.parallel_experts, spec.norm
    dense = layer.norm("dense_norm", add_mlp(layer, x, spec.dense), norm, names.dense_norm)
    gain = layer.tensor("router_gain", names.router_gain, layer.width)
    x = add(ops.Norm(layer.name("router_norm"), residual, norm.kind, layer.width, norm.eps, gain))
    x = add(ops.Adjust(layer.name("router_input"), x, scale=layer.width**-0.5))
    scores = _scores(layer, x, spec.experts)
    x = layer.norm("experts_norm", residual, norm, names.expert_norms.on_input)
    scales = layer.tensor("expert_scales", names.expert_scales, spec.experts.count)
    routed = _routed(layer, x, scores, spec.experts, layer.width, scales)
    routed = layer.norm("experts_output_norm", routed, norm, names.expert_norms.on_output)
    return add(ops.AddResidual(layer.name("all_experts"), dense, routed))


def _scores(layer: Layer, x: str, spec: ExpertsSpec) -> str:
    parts, module = layer.parts, f"{layer.module}.{layer.names.experts.router}"
    weight = parts.weights.take(f"{module}.weight", (spec.count, layer.width))
    router = parts.projection(layer.name("router"), module, weight, spec.bias)
    return parts.add(ops.Linear(router.site, x, router, role="router"))


def _routed(
    layer: Layer, x: str, scores: str, spec: ExpertsSpec, width: int, scales: Tensor | None = None
) -> str:
    def projection(index: int, part: str) -> ops.Projection:
        module = f"{layer.module}.{names.experts}.{index}.{getattr(names, part)}"
        shape = (width, spec.width) if part == "down" else (spec.width, width)
        site = layer.name(f"experts.{index}.{part}")
        if not stacked:
            weight = layer.parts.weights.take(f"{module}.weight", shape)
            return layer.parts.projection(site, module, weight, spec.bias)
        weight, bias = _from_stack(layer, spec, index, part, shape)
        bias = bias and replace(bias, name=f"{site}.bias")
        return replace(layer.parts.projection(site, module, weight), bias=bias)

    names = layer.names.experts
    stacked = layer.parts.weights.find(f"{layer.module}.{names.experts}.down_proj") is not None
    experts = tuple(
        ops.Expert(
            projection(index, "gate") if spec.gated else None,
            projection(index, "up"),
            projection(index, "down"),
        )
        for index in range(spec.count)
    )
    bias = None
    if spec.selection_bias:
        bias = layer.tensor("selection_bias", names.selection_bias, spec.count)
    op = ops.Experts(
        *(layer.name("experts"), x, scores, experts, spec.top_k, spec.activation, spec.renormalize),
        scoring=spec.scoring,
        selection_bias=bias,
        groups=spec.groups,
        top_groups=spec.top_groups,
        group_best=spec.group_best,
        renormalize_eps=spec.renormalize_eps,
        scale=spec.scale,
        expert_scales=scales,
        clamp=ops.Clamp(*spec.clamp) if spec.clamp else None,
    )
    return layer.parts.add(op)


def _stacks_are_transposed(layer: Layer, spec: ExpertsSpec) -> bool:
    names = layer.names.experts
    if names.transposed is not None:
        return names.transposed
    # One stack may be square, but not both.
    shapes = {"gate_up": (layer.width, 2 * spec.width), "down": (spec.width, layer.width)}
    for name, shape in shapes.items():
        stack = layer.parts.weights.find(f"{layer.module}.{names.experts}.{name}_proj")
        if stack is None or stack.shape[1:] != shape:
            return False
    return True


def _from_stack(
    layer: Layer, spec: ExpertsSpec, index: int, part: str, shape: tuple[int, int]
) -> tuple[Tensor, Tensor | None]:
    """One expert's matrix and bias, from the tensors that hold all of a layer's."""
    (outputs, inputs), weights, names = shape, layer.parts.weights, layer.names.experts
    name, total, rows = f"{part}_proj", outputs, range(outputs)
    if spec.gated and part != "down":
        name, total, second = "gate_up_proj", 2 * outputs, int(part == "up")
        rows = range(second * outputs, (second + 1) * outputs)
        if layer.names.modules.interleaved:
            rows = range(second, total, 2)
    key = f"{layer.module}.{names.experts}.{name}"
    if _stacks_are_transposed(layer, spec):
        stack = transposed(weights.take(key, (spec.count, inputs, total)))
    else:
        stack = weights.take(key, (spec.count, total, inputs))
    weight = take_rows(take_matrix(stack, index), rows)
    if not spec.bias:
        return weight, None
    return weight, take_rows(
        take_matrix(weights.take(f"{key}_bias", (spec.count, total)), index), rows
    )
