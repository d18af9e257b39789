"""Assembles layers whose branches read from, and add to, several gated residual streams."""

from dataclasses import replace

from qiln.graph import ops
from qiln.graph.assemble.attention import add_attention
from qiln.graph.assemble.mlp import add_experts, add_mlp
from qiln.graph.assemble.ngrams import dilated_taps, embed_ngrams
from qiln.graph.assemble.parts import Layer, Parts
from qiln.graph.assemble.recurrent import add_recurrent
from qiln.models.names import separate
from qiln.models.spec import ExpertsSpec, LayerSpec, MlpSpec, NgramSpec, StreamsSpec
from qiln.tensor import Tensor

_MIXER = separate(
    down="input_mix_weight_down", up="input_mix_weight_up", shares="block_inject_weight"
)
_NGRAMS = separate(key="key_proj", value="value_proj")


def add_stream_layer(layer: Layer, x: str, spec: LayerSpec, streams: StreamsSpec) -> str:
    add = layer.parts.add
    if spec.ngrams is not None:
        x = _add_ngrams(layer.within("ngrams", _NGRAMS, "ple"), x, spec.ngrams, streams)
    for part, branch in (("attn", spec.attention or spec.recurrent), ("mlp", spec.mlp)):
        block = layer.within(f"{part}_streams", _MIXER, f"{part}_hyper_connection")
        normed, y = _mix(block, x, streams)
        if isinstance(branch, MlpSpec):
            y = add_mlp(layer, y, branch)
        elif isinstance(branch, ExpertsSpec):
            y = add_experts(layer, y, branch)
        elif spec.attention is not None:
            y = add_attention(layer, y, spec.attention)
        elif spec.recurrent is not None:
            y = add_recurrent(layer, y, spec.recurrent)
        total = streams.count * layer.width
        (shares,) = block.linears(normed, total, False, ("shares",), shares=streams.count)
        shares = add(ops.Adjust(block.name("shares_scaled"), shares, 1 / streams.count))
        y = add(ops.Repeat(block.name("repeated"), y, streams.count))
        y = add(ops.Gate(block.name("shared_out"), y, shares))
        x = add(ops.AddResidual(block.name("sum"), x, y, 2.0))
    return x


def merge_streams(parts: Parts, x: str, streams: StreamsSpec) -> str:
    """It stands where a final norm would."""
    block = Layer(parts, len(parts.spec.layers)).within("streams", _MIXER)
    block.module = parts.under_root("hyper_connection_mixer")
    return _mix(block, x, streams)[1]


def _mix(block: Layer, x: str, spec: StreamsSpec) -> tuple[str, str]:
    """Returns the normalised streams, and their gated mean."""
    add, total = block.parts.add, spec.count * block.width
    normed = _norm_each(block, "hc_norm", x, spec)
    (low,) = block.linears(normed, total, False, down=spec.rank)
    low = add(ops.Adjust(block.name("down_scaled"), low, 1 / spec.count))
    low = add(ops.Activate(block.name("activated"), low, "silu"))
    (gates,) = block.linears(low, spec.rank, False, up=total)
    gated = add(ops.Gate(block.name("gated"), normed, gates))
    return normed, add(ops.MeanOfStreams(block.name("mean"), gated, spec.count))


def _norm_each(block: Layer, module: str, x: str, spec: StreamsSpec) -> str:
    """Each stream has gains of its own, which one Norm cannot say."""
    x = block.norm(module, x, replace(spec.norm, gain=False), "")
    stored = block.tensor(f"{module}_gains", f"{module}.weight", spec.count * block.width)
    offset = spec.norm.gain_offset
    gains = Tensor(stored.name, stored.shape, "float32", lambda: stored.as_float32() + offset)
    return block.parts.add(ops.Scale(block.name(f"{module}_gains"), x, gains))


def _add_ngrams(block: Layer, x: str, spec: NgramSpec, streams: StreamsSpec) -> str:
    """Each stream takes as much of the n-grams' value as it agrees with their key."""
    add, count, total = block.parts.add, streams.count, streams.count * block.width
    rows = embed_ngrams(block, spec)
    key, value = block.linears(rows, spec.width, False, key=total, value=block.width)
    key = _norm_each(block, "norm_key", key, streams)
    query = _norm_each(block, "norm_query", x, streams)
    gates = add(ops.Agreement(block.name("agreement"), query, key, count))
    value = add(ops.Repeat(block.name("repeated"), value, count))
    value = add(ops.Gate(block.name("gated"), value, gates))
    normed, taps = _norm_each(block, "norm_conv", value, streams), dilated_taps(block, spec, total)
    state = len(block.parts.states)
    convolved = add(ops.Convolve(block.name("convolved"), normed, taps, state, kind="silu"))
    value = add(ops.AddResidual(block.name("both"), value, convolved))
    return add(ops.AddResidual(block.name("sum"), x, value))
