"""A tiny Llama that takes spans of rows, and a second graph, "tower", that makes them.

The decoder also gives its last hidden rows. The oracle for both is plain torch and transformers.
"""

from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest

import qiln
from qiln.graph import assemble, ops
from qiln.info import GraphInfo, Site
from qiln.prompt import Source
from qiln.tensor import Tensor

SOURCE_WIDTH = 12  # of the rows that the tower takes
LONGEST_SOURCE = 48
_HEADS = 2


def tower_weights(width):
    rng = np.random.default_rng(7)
    shapes = {"in": SOURCE_WIDTH, "q": width, "k": width, "v": width}
    return {
        name: (rng.standard_normal((width, inputs)) / inputs**0.5).astype(np.float32)
        for name, inputs in shapes.items()
    }


def source_rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, SOURCE_WIDTH), np.float32)


def reference_tower(source, width):
    import torch

    weights = {name: torch.from_numpy(each) for name, each in tower_weights(width).items()}
    x = torch.from_numpy(source) @ weights["in"].T
    q, k, v = ((x @ weights[name].T).view(len(x), _HEADS, -1).transpose(0, 1) for name in "qkv")
    mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    return (x + mixed.transpose(0, 1).flatten(1)).numpy()


def reference_decoder(folder, tokens, rows=None, positions=None, visible_until=None):
    """transformers' logits and last hidden rows. `rows` maps a span's start to its rows."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    own = torch.arange(len(tokens))
    with torch.no_grad():
        embedded = model.get_input_embeddings()(torch.tensor(tokens))
        for start, each in (rows or {}).items():
            embedded[start : start + len(each)] = torch.from_numpy(each)
        last = own if visible_until is None else torch.tensor(visible_until)
        result = model(
            inputs_embeds=embedded[None],
            position_ids=(own if positions is None else torch.tensor(positions))[None],
            attention_mask=torch.where(own <= last[:, None], 0.0, -torch.inf)[None, None],
            output_hidden_states=True,
        )
    return result.logits[0].numpy(), result.hidden_states[-1][0].numpy()


def _tower(width):
    linears, sites = [], []
    for name, values in tower_weights(width).items():
        site, x = f"tower.{name}", "source" if name == "in" else "tower.in"
        weight = Tensor(f"{site}.weight", values.shape, "float32", values.copy)
        linears.append(ops.Linear(site, x, ops.Projection(site, weight)))
        sites.append(Site(site, site, values.shape[1], width, ((0, width),), graph="tower"))
    size = width // _HEADS
    shape = {"heads": _HEADS, "kv_heads": _HEADS, "head_dim": size, "scale": size**-0.5}
    return sites, (
        ops.TakeRows("source", None, SOURCE_WIDTH),
        *linears,
        ops.Attention("mixed", "tower.q", "tower.k", "tower.v", 0, causal=False, **shape),
        ops.AddResidual("sum", "tower.in", "mixed"),
        ops.Pool("every_row", "sum", "none"),
    )


def _extended(model):
    embed, *layers, head = model.graph().ops
    width = embed.table.shape[1]
    decoder = (
        replace(embed, out="tokens"),
        ops.TakeRows(embed.out, "tokens", width),
        *(replace(op, two_way_spans=True) if type(op) is ops.Attention else op for op in layers),
        ops.SideOutput("last_rows", head.x, "hidden"),
        head,
    )
    main = replace(
        model.info.main,
        inputs=("input_ids", "rows", "row_mask", "rotary_positions", "visible_until"),
        outputs={**model.info.main.outputs, "hidden": width},
        row_width=width,
    )
    declared = GraphInfo(
        "tower",
        ("rows",),
        {"hidden": width},
        row_width=SOURCE_WIDTH,
        whole_inputs=True,
        form="cacheless",
        length=LONGEST_SOURCE,
    )
    sites, tower = _tower(width)
    info = replace(model.info, graphs=(main, declared), sites=(*model.info.sites, *sites))
    return ops.BlockModel(info, {main.name: decoder, "tower": tower})


@contextmanager
def with_tower():
    """Checkpoints get a tower meanwhile. Their keys do not say so: use a checkpoint of your own."""
    plain = assemble.assemble
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assemble, "assemble", lambda *a, **k: _extended(plain(*a, **k)))
        yield


def export_with_tower(checkpoint, out, **form):
    with with_tower():
        return qiln.export(checkpoint, out, **form)


def source_of(rows, graph="tower"):
    rows = np.array(rows, np.float32)
    return Source(graph, len(rows), sha256(rows.tobytes()).hexdigest(), lambda: {"rows": rows})
