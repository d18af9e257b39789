"""A linear classifier over an embedder's vectors, and the folder that `qiln train` saves."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from qiln.checkpoint.files import read_json
from qiln.checkpoint.hub import Hub, as_downloaded
from qiln.checkpoint.layout import HEAD_FILE
from qiln.checkpoint.weights import read_safetensors
from qiln.errors import AdapterError, CheckpointError
from qiln.info import PoolingInfo
from qiln.runner import Floats
from qiln.store.digests import bytes_digest, digest_of

WEIGHTS_FILE = "head.safetensors"
# A head keeps the vectors of these, by which it knows its encoder in any format and on any target.
PROBES = ("Where is my parcel?", "Rivers flow into the sea.")
_VERSION = 1
_PROMPT_NAME = "trained"


class HeadSettings(msgspec.Struct, frozen=True):
    encoder: str  # a hub id, or an absolute path
    encoder_key: str  # a hub id's commit, or the digest of a folder
    labels: tuple[str, ...]
    prompt: str = ""  # what was put before each text
    version: int = _VERSION


@dataclass(frozen=True, eq=False)
class Head:
    settings: HeadSettings
    weight: Floats  # [labels, width]; the calibration is part of it
    bias: Floats
    probes: Floats  # [PROBES, width], or narrower if the encoder cuts its vectors

    def logits(self, vector: Floats) -> Floats:
        """Not through BLAS, whose order of summing depends on the machine."""
        sums = np.multiply(self.weight, vector, dtype=np.float64).sum(axis=1)
        return np.asarray(sums + self.bias, np.float32)

    def fits(self, probes: Floats) -> bool:
        """Rounded weights move a vector far less than another text or another model does."""
        if probes.shape != self.probes.shape:
            return False
        moved = np.linalg.norm(probes - self.probes, axis=1).max()
        return bool(moved <= np.linalg.norm(self.probes[0] - self.probes[1]) / 4)

    def pooling(self, encoder: PoolingInfo) -> PoolingInfo:
        prompts = ((_PROMPT_NAME, self.settings.prompt),)
        labels = self.settings.labels
        return replace(encoder, labels=labels, prompts=prompts, default_prompt=_PROMPT_NAME)

    def digest(self) -> str:
        arrays = bytes_digest([self.weight.tobytes(), self.bias.tobytes()])
        return digest_of([msgspec.to_builtins(self.settings), arrays])

    def encoder(self, hub: Hub) -> tuple[str, str | None]:
        """The model that it was trained on, and its revision unless that is the usual one."""
        name, commit = self.settings.encoder, self.settings.encoder_key.partition(":")[0]
        if not os.path.isabs(name):
            usual = as_downloaded(name, replace(hub, revision=None))
            return name, None if usual and usual.folder.name == commit else commit
        if not os.path.exists(name):
            raise AdapterError(
                f"the head was trained on {name}, which is not on this machine; put that model's "
                f"new place in {HEAD_FILE}, or give the model, with --adapter NAME=HEAD"
            )
        return name, None

    def save(self, folder: Path) -> None:
        from safetensors.numpy import save

        arrays = {"weight": self.weight, "bias": self.bias, "probes": self.probes}
        contiguous = {name: np.ascontiguousarray(each) for name, each in arrays.items()}
        (folder / WEIGHTS_FILE).write_bytes(save(contiguous))
        (folder / HEAD_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(self.settings)))


def read_head(source: str | os.PathLike[str]) -> Head:
    folder = Path(source).expanduser()
    try:
        given = read_json(folder / HEAD_FILE)
        if given.get("version", _VERSION) != _VERSION:
            raise AdapterError(f"the head {source} is from a newer release; upgrade Qiln")
        settings = msgspec.convert(given, HeadSettings)
        tensors = read_safetensors(folder / WEIGHTS_FILE)
        head = Head(
            settings, *(tensors[name].as_float32().copy() for name in ("weight", "bias", "probes"))
        )
        count = len(settings.labels)
        if (head.weight.shape[:-1], head.bias.shape) != ((count,), (count,)) or count < 2:
            raise CheckpointError(f"its weights are not for its {count} labels")
    except (CheckpointError, msgspec.ValidationError, KeyError, OSError) as error:
        raise AdapterError(f"the head {source} is damaged ({error}); train it again") from None
    return head
