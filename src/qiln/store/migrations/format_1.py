"""From the exports and packages of format 1 to those of format 2."""

from typing import Any

# Families did not yet state their own.
_RENAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
    (".embed_out.", ".lm_head."),
)


def next_info(info: dict[str, Any]) -> dict[str, Any]:
    return {"module_names": {"renames": _RENAMES}, **info}
