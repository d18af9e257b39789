"""Assembles a feed-forward branch, dense or sparse."""

from operator import itemgetter

from qiln.graph import ops
from qiln.graph.assemble.parts import Layer
from qiln.graph.weights import derived
from qiln.models.spec import ExpertsSpec, MlpSpec


def add_mlp(layer: Layer, x: str, spec: MlpSpec) -> str:
    out = layer.name("activated")
    if spec.gated:
        gate, up = layer.linears(x, layer.width, spec.bias, gate=spec.width, up=spec.width)
        activate = ops.Activate(out, gate, spec.activation, factor=up)
    else:
        (up,) = layer.linears(x, layer.width, spec.bias, up=spec.width)
        activate = ops.Activate(out, up, spec.activation)
    return layer.linears(layer.parts.add(activate), spec.width, spec.bias, down=layer.width)[0]


def add_experts(layer: Layer, x: str, spec: ExpertsSpec) -> str:
    parts, names = layer.parts, layer.names.experts
    block = f"{layer.module}.{names.block}"
    stacked = parts.weights.find(f"{layer.module}.{names.stacked_down}") is not None
    module = f"{block}.{names.router}"
    stored = f"{layer.module}.{names.stacked_router}" if stacked else module
    weight = parts.weights.take(f"{stored}.weight", (spec.count, layer.width))
    router = parts.projection(layer.name("router"), module, weight)
    scores = parts.add(ops.Linear(router.site, x, router, role="router"))

    def projection(index: int, part: str) -> ops.Projection:
        module = f"{block}.experts.{index}.{getattr(names, part)}"
        rows, inputs = (layer.width, spec.width) if part == "down" else (spec.width, layer.width)
        if stacked:
            name, shares = (names.stacked_down, 1) if part == "down" else (names.stacked_gate_up, 2)
            stack = parts.weights.take(
                f"{layer.module}.{name}", (spec.count, shares * rows, inputs)
            )
            start = rows if part == "up" else 0
            weight = derived(stack, (rows, inputs), itemgetter((index, slice(start, start + rows))))
        else:
            weight = parts.weights.take(f"{module}.weight", (rows, inputs))
        return parts.projection(layer.name(f"experts.{index}.{part}"), module, weight)

    experts = tuple(
        ops.Expert(*(projection(index, part) for part in ("gate", "up", "down")))
        for index in range(spec.count)
    )
    routing = spec.top_k, spec.activation, spec.renormalize
    return parts.add(ops.Experts(layer.name("experts"), x, scores, experts, *routing))
