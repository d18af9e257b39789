"""Checks that a graph is whole and that its sizes agree, so that targets can rely on both."""

from qiln.graph import ops
from qiln.graph.fields import leaves
from qiln.info import KvShape
from qiln.tensor import Tensor


def verify(graph: ops.BlockGraph) -> dict[str, int]:
    """Returns the width of every value. A ValueError names the first fault."""
    checker = _Checker(graph)
    for op in graph.ops:
        try:
            checker.check(op)
        except ValueError as fault:
            raise ValueError(f"{type(op).__name__} {op.out!r} {fault}") from None
    checker.check_end()
    return checker.widths


def _need(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _need_shape(tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"has {tensor.name} of shape {list(tensor.shape)}, not {list(shape)}")


def _matrix(tensor: Tensor) -> tuple[int, int]:
    _need(len(tensor.shape) == 2, f"has {tensor.name}, which is not a matrix")
    return tensor.shape[0], tensor.shape[1]


class _Checker:
    def __init__(self, graph: ops.BlockGraph) -> None:
        self.graph = graph
        self.info = graph.info
        self.widths: dict[str, int] = {}
        self.selected: set[str] = set()  # the values that have only the rows that want logits
        self.unseen_sites = {site.name: site for site in graph.info.sites}
        self.layers = 0

    def check(self, op: ops.Op) -> None:
        inputs = ops.inputs_of(op)
        _need(op.out not in self.widths, "is defined twice")
        _need(all(name in self.widths for name in inputs), "reads a value that is not defined")
        tensors = [leaf for _, leaf in leaves(op) if isinstance(leaf, Tensor)]
        _need(all(0 not in tensor.shape for tensor in tensors), "has an empty weight")
        if self.selected:
            needs_all_rows = (
                ops.Embed | ops.AddPositions | ops.Rope | ops.Attention | ops.SelectRows
            )
            _need(not isinstance(op, needs_all_rows), "comes after SelectRows")
            _need(self.selected.issuperset(inputs), "reads a value from before SelectRows")
        if self.selected or isinstance(op, ops.SelectRows):
            self.selected.add(op.out)
        self.widths[op.out] = self._width(op, [self.widths[name] for name in inputs])

    def check_end(self) -> None:
        info = self.info
        _need(self.selected, "there is no SelectRows")
        _need(self.widths[self.graph.ops[-1].out] == info.vocab_size, "it does not end in logits")
        _need(0 < self.layers == len(info.kv), "some layers are missing")
        _need(not self.unseen_sites, "some projections are missing")
        _need(info.trained_context > 0, "its context length is not positive")
        _need(info.max_context is None or info.max_context > 0, "its context limit is not positive")

    def _width(self, op: ops.Op, inputs: list[int]) -> int:
        if isinstance(op, ops.Embed):
            vocab, width = _matrix(op.table)
            _need(vocab == self.info.vocab_size, "does not cover the vocabulary")
            self._site(op, vocab, width)
            return width
        width = inputs[0]
        match op:
            case ops.AddPositions():
                rows, limit = _matrix(op.table)[0], self.info.max_context
                _need_shape(op.table, rows, width)
                _need(limit and 0 <= op.offset <= rows - limit, "does not cover the context")
            case ops.Norm():
                _need(op.size > 0 and width % op.size == 0, "has a size that does not fit")
                _need(op.eps > 0, "has an epsilon that is not positive")
                _need_shape(op.weight, op.size)
                _need_shape(op.bias, op.size)
            case ops.Linear():
                return self._projection(op.projection, width)
            case ops.Rope():
                pairs = len(op.rotation.frequencies)
                _need(0 < 2 * pairs <= op.head_dim and width % op.head_dim == 0, "does not fit")
                long = op.long_rotation or op.rotation
                _need(len(long.frequencies) == pairs, "has rotations of different sizes")
            case ops.Attention():
                self._attention(op, inputs)
            case ops.Experts():
                self._experts(op, *inputs)
            case ops.Adjust():
                _need(op.bounds is None or op.bounds[0] <= op.bounds[1], "has crossed bounds")
                _need(op.soft_cap is None or op.soft_cap > 0, "has a cap that is not positive")
            case _:
                _need(len(set(inputs)) == 1, "has inputs of different widths")
        return width

    def _projection(self, projection: ops.Projection, inputs: int) -> int:
        outputs = _matrix(projection.weight)[0]
        _need_shape(projection.weight, outputs, inputs)
        _need_shape(projection.bias, outputs)
        self._site(projection, inputs, outputs)
        return outputs

    def _site(self, owner: ops.Projection | ops.Embed, inputs: int, outputs: int) -> None:
        site = self.unseen_sites.pop(owner.site, None)
        if site is None:
            raise ValueError(f"has the unknown or repeated site {owner.site!r}")
        sizes = site.inputs, sum(stop - start for start, stop in site.rows), site.embedding
        _need(sizes == (inputs, outputs, isinstance(owner, ops.Embed)), "does not fit its site")
        if bank := owner.lora:
            count = len(self.info.adapters) + 1
            _need(len(bank.a.shape) == 3 and len(bank.scales) == count > 1, "has unknown adapters")
            _need_shape(bank.a, count, bank.a.shape[1], inputs)
            _need_shape(bank.b, count, outputs, bank.a.shape[1])

    def _attention(self, op: ops.Attention, inputs: list[int]) -> None:
        _need(op.layer == self.layers < len(self.info.kv), "is out of order")
        _need(self.info.kv[op.layer] == KvShape(op.kv_heads, op.head_dim), "does not fit its cache")
        _need(op.kv_heads > 0 and op.heads % op.kv_heads == 0, "has uneven groups of heads")
        heads = op.heads, op.kv_heads, op.kv_heads
        _need(inputs == [count * op.head_dim for count in heads], "does not fit its inputs")
        _need(op.window is None or op.window > 0, "has an empty window")
        _need(op.soft_cap is None or op.soft_cap > 0, "has a cap that is not positive")
        _need(op.alibi is None or len(op.alibi.slopes) == op.heads, "lacks a slope for each head")
        self.layers += 1

    def _experts(self, op: ops.Experts, width: int, scores: int) -> None:
        _need(0 < op.top_k <= len(op.experts) == scores, "does not fit its router")
        inner = _matrix(op.experts[0].gate.weight)[0]
        for expert in op.experts:
            gate, up = self._projection(expert.gate, width), self._projection(expert.up, width)
            down = self._projection(expert.down, inner)
            _need((gate, up, down) == (inner, inner, width), "has experts of different sizes")
