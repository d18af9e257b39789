"""GGUF files for tests: those that llama.cpp's converter made, and changed copies of them."""

import functools
import tarfile
from pathlib import Path

import numpy as np

ARCHIVE = Path(__file__).parent.parent / "fixtures" / "gguf.tar.xz"
SEEING_ARCHIVE = ARCHIVE.with_name("mmproj.tar.xz")
DRAFT_ARCHIVE = ARCHIVE.with_name("drafts.tar.xz")
POOLED_ARCHIVE = ARCHIVE.with_name("pooled.tar.xz")
OLLAMA_ARCHIVE = ARCHIVE.with_name("ollama.tar.xz")
PROMPT = [(7 * n * n + 3 * n) % 297 for n in range(40)]
SCORED = [1, 39]  # the positions whose logits are recorded


@functools.cache
def archived(path=ARCHIVE):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def converted(name, folder, archive=ARCHIVE):
    path = folder / f"{name}.gguf"
    path.write_bytes(archived(archive)[path.name])
    return path


def converted_pair(name, folder):
    """A model that sees, and its mmproj file."""
    paths = folder / f"{name}.gguf", folder / f"mmproj-{name}.gguf"
    for path in paths:
        path.write_bytes(archived(SEEING_ARCHIVE)[path.name])
    return paths


def read_parts(path):
    """The metadata as {key: (value, type)}, and the tensors as {name: array}."""
    import gguf

    reader = gguf.GGUFReader(path)
    fields = (field for field in reader.fields.values() if not field.name.startswith("GGUF."))
    metadata = {field.name: (field.contents(), field.types[0]) for field in fields}
    return metadata, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def write_gguf(path, metadata, tensors, **options):
    """A value may leave out its type. A quantised tensor is (its bytes, its type)."""
    import gguf

    typed = {
        key: value if isinstance(value, tuple) else (value, gguf.GGUFValueType.get_type(value))
        for key, value in metadata.items()
    }
    writer = gguf.GGUFWriter(path, typed.pop("general.architecture")[0], **options)
    for key, (value, kind) in typed.items():
        # The writer takes a list of integers for 32-bit ones.
        wide = isinstance(value, list) and any(type(x) is int and x >= 2**31 for x in value)
        writer.add_key_value(key, value, kind, gguf.GGUFValueType.UINT64 if wide else None)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, shape, seed=0, limit=500):
    """Random bytes of a quantised tensor, from the blocks whose values are of an ordinary size."""
    import gguf

    span, size = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // span
    blocks = np.random.default_rng(seed).integers(0, 256, (200 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    return blocks[(largest > 0.05) & (largest < limit)][:count].reshape(*shape[:-1], -1)
