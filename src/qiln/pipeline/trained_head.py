"""A trained head in a model's place: its encoder's checkpoint, with the head as a classifier."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from qiln.adapters.head import Head, read_head
from qiln.checkpoint.hub import Hub
from qiln.errors import AdapterError
from qiln.store.manifest import manifest_name
from qiln.tensor import Tensor

if TYPE_CHECKING:
    from qiln.graph.ops import BlockModel
    from qiln.models import Translation

_MODULE = "trained_head"


def head_and_encoder(path: str | os.PathLike[str], hub: Hub) -> tuple[Head, str, Hub]:
    head = read_head(path)
    encoder, revision = head.encoder(hub)
    is_export = os.path.isfile(encoder) and encoder.endswith(".onnx")
    marks = (os.path.join(encoder, manifest_name(kind)) for kind in ("export", "package"))
    if is_export or any(map(os.path.exists, marks)):
        raise AdapterError(
            f"the head {path} was trained on the finished {encoder}; load that, with the head "
            "among its adapters"
        )
    return head, encoder, replace(hub, revision=revision)


def require_same_encoder(head: Head, name: str, key: Callable[[], str]) -> None:
    """A hub model is taken at the head's commit. A folder may have been replaced since."""
    if os.path.isabs(head.settings.encoder) and key() != head.settings.encoder_key:
        raise AdapterError(
            f"{head.settings.encoder} has changed since {name} was trained on it; train it again"
        )


def assemble_with(
    head: Head,
    assemble: "Callable[..., BlockModel]",
    tensors: Mapping[str, Tensor],
    translation: "Translation",
) -> "BlockModel":
    from qiln.models.spec import HeadSpec

    spec, names = translation.spec, translation.names
    if spec.pooling is None or spec.pooling.info.labels or spec.pooling.kind == "none":
        raise AdapterError("a head needs an embedder; give the config_overrides of its training")
    pooling = replace(spec.pooling, info=head.pooling(spec.pooling.info))
    own = {
        f"{_MODULE}.{name}": Tensor(f"{_MODULE}.{name}", array.shape, "float32", array.copy)
        for name, array in (("weight", head.weight), ("bias", head.bias))
    }
    spec = replace(spec, pooling=pooling, head=HeadSpec(tied=False, bias=True))
    changed = replace(translation, spec=spec, names=replace(names, head=_MODULE))
    return assemble(changed, tensors={**tensors, **own})
