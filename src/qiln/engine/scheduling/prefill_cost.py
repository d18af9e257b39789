"""How a prompt token's cost grows with its position, so that deep steps last no longer."""

from dataclasses import dataclass

from qiln.info import ModelInfo

# Attention to one position costs about as much as this many weights, for each value of its key.
_WEIGHTS_PER_KEY_VALUE = 20
_HEADS_PER_LATENT = 4  # a latent row serves at least so many times more heads than a KV head does
# A model smaller than this has such quick steps that they may grow to match this one's.
_QUICK_BELOW_PARAMETERS = 360_000_000
_SHALLOW = 256
_NARROW_WINDOW = 1024
# A long prompt's steps are cut further, to well under a second on two cores. A large model's
# cannot be, and a sparse one needs full chunks to use its experts well.
_LONG_PROMPT = 1024
_LONG_SURCHARGE = 4 / 3
_LARGE_PARAMETERS = 1_000_000_000


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class PrefillCost:
    """In tokens at the start of a prompt. The default does not grow."""

    base: float = 1.0
    per_position: float = 0.0
    surcharge: float = 1.0

    @classmethod
    def of(cls, info: ModelInfo) -> "PrefillCost":
        growing = [kv for kv in info.main.kv if not kv.window or kv.window > _NARROW_WINDOW]
        keys = (kv.head_dim * (_HEADS_PER_LATENT if kv.rotary else kv.heads) for kv in growing)
        attention = _WEIGHTS_PER_KEY_VALUE * sum(keys)
        unit = max(info.parameters, _QUICK_BELOW_PARAMETERS) + _SHALLOW * attention
        surcharge = _LONG_SURCHARGE if info.parameters < _LARGE_PARAMETERS else 1.0
        return cls(info.parameters / unit, attention / unit, surcharge)

    def at(self, position: int, length: int = 0) -> float:
        surcharge = self.surcharge if length > _LONG_PROMPT else 1.0
        return max((self.base + position * self.per_position) * surcharge, 1.0)

    def between(self, start: int, end: int) -> float:
        return (end - start) * self.at((start + end) // 2, end)
