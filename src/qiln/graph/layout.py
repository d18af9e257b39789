"""The names that the ONNX writer and reader agree on."""

import xxhash
from onnx import ModelProto

BLOCK_DOMAIN = "qiln"  # a call for each block op
HELPER_DOMAIN = "qiln.shared"  # masks and tables that several block ops share

# A call's attributes are the op's settings. This one more names each of its inputs.
OPERANDS = "operands"

FORMAT_KEY = "qiln.format"  # the format version that `qiln.info` is read by
INFO_KEY = "qiln.info"
GRAPH_KEY = "qiln.graph"  # which of the model's graphs the file holds
DIGEST_KEY = "qiln.digest"


def digest(model: ModelProto, info: str) -> str:
    """Covers all but the weights. The reader skips function bodies, so it must notice an edit."""
    state = xxhash.xxh3_128(info.encode())
    for part in (*model.graph.input, *model.graph.output, *model.graph.node, *model.functions):
        state.update(part.SerializeToString(deterministic=True))
    return state.hexdigest()
