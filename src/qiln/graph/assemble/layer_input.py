"""Assembles per-layer embeddings. Each layer looks up and projects only its own share."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from qiln.graph import ops
from qiln.graph.assemble.parts import Layer
from qiln.graph.weights import derived
from qiln.info import Site
from qiln.models.spec import LayerInputSpec
from qiln.tensor import Part, Tensor, packed


def add_layer_input(layer: Layer, x: str, embedded: str, spec: LayerInputSpec) -> str:
    """Returns x with the branch added."""
    add, names = layer.parts.add, layer.names.layer_input
    block = layer.within("input", names.projections)
    own = _own_input(block, embedded, spec)
    (gate,) = block.linears(x, layer.width, False, gate=spec.width)
    gate = add(ops.Activate(block.name("activated"), gate, spec.activation))
    gated = add(ops.Multiply(block.name("gated"), gate, own))
    (branch,) = block.linears(gated, spec.width, False, out=layer.width)
    branch = block.norm("norm", branch, spec.norm, names.norm)
    return add(ops.AddResidual(block.name("sum"), x, branch))


def _own_input(block: Layer, embedded: str, spec: LayerInputSpec) -> str:
    parts, names, vocab = block.parts, block.names.layer_input, block.parts.spec.vocab_size
    share = block.index * spec.width, (block.index + 1) * spec.width

    module = parts.under_root(names.projection)
    stored = parts.weights.find(f"{module}.weight")  # with more layers, if the model was cut short
    total = max([len(parts.spec.layers) * spec.width, *(stored.shape[:1] if stored else ())])
    weight = parts.weights.take(f"{module}.weight", (total, block.width))
    projection = parts.projection(block.name("projected"), module, weight, rows=(share,))
    x = parts.add(ops.Linear(projection.site, embedded, projection))
    # The projection is divided by sqrt(width) before its norm, which only changes the epsilon.
    norm = replace(spec.norm, eps=spec.norm.eps * block.width)
    module = parts.under_root(names.projection_norm)
    x = parts.norm(block.name("projected_norm"), x, norm, module, spec.width)

    module, site = parts.under_root(names.table), block.name("embed")
    table = _columns(parts.weights.take(f"{module}.weight", (vocab, total)), *share)
    parts.sites.append(Site(site, module, vocab, total, (share,), embedding=True))
    table = replace(table, name=f"{site}.weight")
    row = parts.add(ops.Embed(site, site, table, spec.width**0.5, masked_token=spec.masked_token))
    x = parts.add(ops.AddResidual(block.name("both"), x, row))
    return parts.add(ops.Adjust(block.name("own"), x, scale=0.5**0.5))


def _columns(table: Tensor, start: int, stop: int) -> Tensor:
    """A packed table stays packed, if the cut falls between its blocks."""
    shape, packing = (table.shape[0], stop - start), table.packing
    spans: list[int] = []

    def cut(part: Part) -> Part:
        def read(rows: slice) -> NDArray[Any]:
            return part.read(rows)[:, start // part.span : -(-stop // part.span)]

        spans.append(part.span)
        return replace(part, read=read)

    if packing is not None and packing.order is None:
        narrow = packing.with_parts(cut)
        if all(start % span == 0 for span in spans):
            return packed(table.name, shape, narrow)
    return derived(table, shape, lambda values: values[:, start:stop])
