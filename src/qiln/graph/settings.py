"""The settings of ops that a dialect reads too."""

from dataclasses import dataclass

from qiln.tensor import Tensor


@dataclass(frozen=True)
class Rotation:
    """Angles are position * frequency; cos and sin are multiplied by `scale`."""

    frequencies: tuple[float, ...]  # one per pair of rotated columns
    scale: float = 1.0


@dataclass(frozen=True)
class Rotations:
    rotation: Rotation
    long_rotation: Rotation | None  # used instead when ctx_len > long_beyond
    long_beyond: int

    def rotation_for(self, ctx_len: int) -> Rotation:
        if self.long_rotation is not None and ctx_len > self.long_beyond:
            return self.long_rotation
        return self.rotation


@dataclass(frozen=True)
class Alibi:
    """Adds gain * slope * (key position - query position) to a head's scores."""

    slopes: tuple[float, ...]
    gain: float = 1.0
    # Adds gain * bf16(bf16(slope) * bf16(key position)) instead, as some models were trained.
    bfloat16: bool = False


@dataclass(frozen=True)
class LoraBank:
    """The exported adapters of one site, padded with zeros to one rank. Row 0 is all zero."""

    a: Tensor  # [adapters + 1, rank, inputs]
    b: Tensor  # [adapters + 1, outputs, rank]
    scales: tuple[float, ...]  # adapters + 1
