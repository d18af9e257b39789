"""Joins a layer's branches to the residual stream."""

from qiln.graph import ops
from qiln.graph.assemble.attention import add_attention, add_cross_attention
from qiln.graph.assemble.latent import add_latent_attention
from qiln.graph.assemble.layer_input import add_layer_input
from qiln.graph.assemble.mlp import add_experts, add_mlp, add_parallel_experts
from qiln.graph.assemble.parts import Layer
from qiln.graph.assemble.recurrent import add_recurrent
from qiln.models.names import NormNames
from qiln.models.spec import BranchNorms, ExpertsSpec, LayerSpec, MlpSpec


def add_layer(layer: Layer, x: str, spec: LayerSpec, embedded: str = "") -> str:
    """`embedded` is the input of the first layer."""

    def join(part: str, x: str, branch: str, norms: BranchNorms, names: NormNames) -> str:
        branch = layer.norm(f"{part}_output_norm", branch, norms.on_output, names.on_output)
        residual = ops.AddResidual(layer.name(f"{part}_sum"), x, branch, spec.residual_scale)
        return layer.norm(f"{part}_sum_norm", layer.parts.add(residual), norms.on_sum, names.on_sum)

    total, norms, names = x, spec.attention_norms, layer.names.attention_norms
    normed = layer.norm("attention_norm", x, norms.on_input, names.on_input)
    if spec.attention is not None and spec.attention.latent is not None:
        branch = add_latent_attention(layer, normed, spec.attention, spec.attention.latent)
        total = join("attention", x, branch, norms, names)
    elif spec.attention is not None:
        total = join("attention", x, add_attention(layer, normed, spec.attention), norms, names)
    elif spec.recurrent is not None:
        total = join("attention", x, add_recurrent(layer, normed, spec.recurrent), norms, names)

    if spec.cross is not None:
        names = layer.names.cross.norms
        asking = layer.norm("cross_norm", total, norms.on_input, names.on_input)
        total = join("cross", total, add_cross_attention(layer, asking, spec.cross), norms, names)

    if spec.mlp is not None:
        norms, names = spec.mlp_norms, layer.names.mlp_norms
        if not spec.parallel or norms.on_input is not None:
            source = x if spec.parallel else total
            normed = layer.norm("mlp_norm", source, norms.on_input, names.on_input)
        if isinstance(spec.mlp, MlpSpec):
            branch = add_mlp(layer, normed, spec.mlp)
        elif isinstance(spec.mlp, ExpertsSpec):
            branch = add_experts(layer, normed, spec.mlp)
        else:
            branch = add_parallel_experts(layer, normed, total, spec.mlp)
        total = join("mlp", total, branch, norms, names)

    if spec.layer_input is not None:
        total = add_layer_input(layer, total, embedded, spec.layer_input)
    if spec.output_scale:
        scale = layer.tensor("output_scale", layer.names.output_scale, 1)
        total = layer.parts.add(ops.Scale(layer.name("scaled"), total, scale))
    return total
