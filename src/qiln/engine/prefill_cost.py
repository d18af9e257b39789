"""How a prompt token's cost grows with its position, so that deep steps last no longer."""

from dataclasses import dataclass

from qiln.info import ModelInfo

# Attention to one position costs about as much as this many weights, for each value of its key.
_WEIGHTS_PER_KEY_VALUE = 20
# A model smaller than this has such quick steps that they may grow to match this one's.
_QUICK_BELOW_PARAMETERS = 360_000_000
_SHALLOW = 256
_NARROW_WINDOW = 1024


@dataclass(frozen=True)
class PrefillCost:
    """In tokens at the start of a prompt. The default does not grow."""

    base: float = 1.0
    per_position: float = 0.0

    @classmethod
    def of(cls, info: ModelInfo) -> "PrefillCost":
        growing = [kv for kv in info.kv if not kv.window or kv.window > _NARROW_WINDOW]
        attention = _WEIGHTS_PER_KEY_VALUE * sum(kv.heads * kv.head_dim for kv in growing)
        unit = max(info.parameters, _QUICK_BELOW_PARAMETERS) + _SHALLOW * attention
        return cls(info.parameters / unit, attention / unit)

    def at(self, position: int) -> float:
        return max(self.base + position * self.per_position, 1.0)

    def between(self, start: int, end: int) -> float:
        return (end - start) * self.at((start + end) // 2)
