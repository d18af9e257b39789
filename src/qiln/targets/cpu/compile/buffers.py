"""Gives each value a buffer, reusing those whose values are no longer needed."""

from qiln.graph import ops
from qiln.targets.cpu.compile.fusion import Fused, only_renames, reads, writes


class BufferPlan:
    """Call `place` for each value that an op writes, then `finish` for that op, in order."""

    def __init__(self, fused: list[Fused]) -> None:
        self.widths: list[int] = []
        self._buffer_of: dict[str, int] = {}
        self._last_reader = {name: op for op in fused for name in reads(op)}
        self._free: list[int] = []
        self.result = -1  # the buffer of the graph's result
        # The caller's array holds the result, so that buffer can serve nothing else.
        self._in_result = set(writes(fused[-1]))
        for op in reversed(fused):
            if isinstance(op, ops.Adjust) and op.out in self._in_result:
                self._in_result.add(op.x)

    def __getitem__(self, name: str) -> int:
        return self._buffer_of[name]

    def place(self, op: Fused, name: str, width: int) -> int:
        in_place = isinstance(op, ops.Op) and op.works_in_place and self._owns(op)
        if in_place and name in self._in_result:
            in_place = self[reads(op)[0]] == self.result
        if in_place or only_renames(op):
            buffer = self[reads(op)[0]]
        else:
            fitting = [b for b in self._free if self.widths[b] == width]
            if fitting and name not in self._in_result:
                buffer = fitting[-1]
                self._free.remove(buffer)
            else:
                buffer = len(self.widths)
                self.widths.append(width)
                if name in self._in_result:
                    self.result = buffer
        self._buffer_of[name] = buffer
        return buffer

    def finish(self, op: Fused) -> None:
        for name in set(reads(op)):
            if self._last_reader[name] is op:
                buffer = self._buffer_of.pop(name)
                if buffer not in self._buffer_of.values():
                    self._free.append(buffer)
        self._free.sort()

    def _owns(self, op: Fused) -> bool:
        """Whether nothing else needs the op's first input, under any name."""
        if not reads(op):
            return False
        name = reads(op)[0]
        holders = list(self._buffer_of.values()).count(self[name])
        return self._last_reader[name] is op and holders == 1
