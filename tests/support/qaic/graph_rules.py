"""What the stand-in compiler asks of a graph, and how it makes one behave as on the device."""

import re

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, numpy_helper

RETAINED = "_RetainedState"
KEEP = "num_logits_to_keep"
CLOUD = "com.qualcomm.cloud"
CUSTOM_OPS = {  # and how many inputs each has, before the gathers gained one
    (CLOUD, "CtxScatter"): 3,
    (CLOUD, "CtxScatterCB"): 4,
    (CLOUD, "CtxGather"): 2,
    (CLOUD, "CtxGatherCB"): 3,
    ("com.qti.aisw.onnx", "CustomRMSNorm"): 2,
}
ALLOWED_TYPES = {TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL}
# Shapes are static, float16 angles are useless, and the cache has its own ops.
BANNED_OPS = {"If", "Loop", "Scan", "NonZero", "Compress", "Unique", "Cos", "Sin", "ScatterND"}


class Refusal(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Refusal(complaint)


def check_graph(path, opset):
    """Returns the model, with its weights loaded."""
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise Refusal(" ".join(str(error).split())) from error
    model = onnx.load(path, load_external_data=False)
    for each in model.opset_import:
        require(each.version == (1 if each.domain else opset), f"wrong opset for {each.domain!r}")
    for tensor in model.graph.initializer:
        where = {entry.key: entry.value for entry in tensor.external_data}.get("location")
        require(len(tensor.raw_data) <= 1024, f"{tensor.name} belongs in external data")
        require(not where or re.fullmatch(r"\w+_[0-9]+\.onnx\.data", where), "data file's name")
    model = onnx.load(path)
    _check_nodes(model, opset)
    _check_interface(model.graph)
    return model


def _check_nodes(model, opset):
    defined = {(function.domain, function.name) for function in model.functions}
    require(defined <= CUSTOM_OPS.keys(), f"unknown functions {defined - CUSTOM_OPS.keys()}")
    constants = list(model.graph.initializer)
    for node in model.graph.node:
        require(node.op_type not in BANNED_OPS, f"{node.op_type} has no place in the graph")
        if node.domain:
            require((node.domain, node.op_type) in defined, f"{node.op_type} has no body")
            count = CUSTOM_OPS[node.domain, node.op_type] + (
                "Gather" in node.op_type and opset > 13
            )
            require(len(node.input) == count, f"{node.op_type} takes {count} inputs")
        constants += [each.t for each in node.attribute if each.HasField("t")]
    for tensor in constants:
        require(tensor.data_type in ALLOWED_TYPES, f"{tensor.name} must be float32")
        if tensor.data_type == TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor)
            largest = np.abs(values).max(initial=0, where=(values != -np.inf) | (opset < 17))
            require(largest <= 65504, f"the constant {tensor.name} overflows float16")
    _check_masks(model.graph, opset)


def _check_masks(graph, opset):
    """No score that float16 can hold may lose to a hidden one."""
    makers = {name: node for node in graph.node for name in node.output}
    for softmax in (node for node in graph.node if node.op_type == "Softmax"):
        mask = makers[softmax.input[0]]
        if mask.op_type == "Where":
            fill = makers[mask.input[2]]
            fill = makers[fill.input[1]] if fill.op_type == "Where" else fill
            hidden = numpy_helper.to_array(fill.attribute[0].t)
            require(hidden == (-np.inf if opset >= 17 else -65504), f"a hidden score is {hidden}")


def _check_interface(graph):
    def form(value):
        tensor = value.type.tensor_type
        return tensor.elem_type, [dim.dim_param or dim.dim_value for dim in tensor.shape.dim]

    inputs, outputs = (
        {each.name: form(each) for each in side} for side in (graph.input, graph.output)
    )
    rows = "full_batch_size" if "batch_index" in inputs else "batch_size"
    for name in [name for name in inputs if re.fullmatch(r"(past_)?(key|value)_cross\.\d+", name)]:
        kind, dims = inputs.pop(name)
        require((kind, dims[0], len(dims)) == (TensorProto.FLOAT, rows, 4), f"{name}'s form")
        if name.startswith("past_"):
            require(outputs.pop(name + RETAINED, None) == (kind, dims), f"{name} is not retained")
    states = [name for name in inputs if name.startswith("past_")]
    layers = range(len(states) // 2)
    require(states == [f"past_{x}.{i}" for i in layers for x in ("key", "value")], "cache names")
    for name in states:
        kind, dims = inputs.pop(name)
        require((kind, dims[::2]) == (TensorProto.FLOAT, [rows, "ctx_len"]), f"{name}'s form")
        require(outputs.pop(name + RETAINED, None) == (kind, dims), f"{name} is not retained")
    per_token = (TensorProto.INT64, ["batch_size", "seq_len"])
    given_rows = inputs.get("rows")
    for name in inputs.keys() & {"rows", "table_weights", "table_rows", "rotary_positions"}:
        kind, dims = inputs.pop(name)
        wanted = TensorProto.FLOAT if name in ("rows", "table_weights") else TensorProto.INT64
        require((kind, dims[:2]) == (wanted, per_token[1]), f"{name}'s form")
    require(inputs.pop("input_ids", given_rows and per_token) == per_token, "input_ids' form")
    name = "position_ids" if states else "attention_mask"
    require(inputs.pop(name, None) == per_token, f"{name}'s form")
    keep = inputs.pop(KEEP, None)
    require(keep in (None, (TensorProto.INT64, [KEEP, 1])), f"{KEEP}'s form")
    for name in ("token_type_ids", "row_mask", "visible_until", "segment_ids", "row_padding"):
        require(inputs.pop(name, per_token) == per_token, f"{name}'s form")
    for name, found in inputs.items():
        known = "batch_index", "lora_ids", "pool_from", "source_length"
        require(name in known, f"unknown input {name}")
        require(found == (TensorProto.INT64, ["batch_size", 1]), f"{name}'s form")
    if list(outputs) == ["output", "memory"]:  # an encoder's
        require(outputs.pop("memory")[1][:2] == outputs["output"][1][:2], "memory's form")
    if not states and len(outputs) == 1:  # an embedder's vectors, or a classifier's or CTC's scores
        ((name, (kind, dims)),) = outputs.items()
        vocab = [each.dims[0] for each in graph.initializer if each.name == "embed.weight"]
        tags = vocab and dims[1] == "seq_len" and dims[-1] < vocab[0]  # labels of each token
        if name == "output" or (name == "logits" and (len(dims) == 2 or given_rows or tags)):
            require((kind, dims[0]) == (TensorProto.FLOAT, "batch_size"), f"{name}'s form")
            return
    known = ["logits"], ["logits", "hidden"], ["logits", "alignment"]
    require(list(outputs) in known, "the other output is logits")
    kind, dims = outputs["logits"]
    require(
        (kind, dims[:2]) == (TensorProto.FLOAT, ["batch_size", KEEP if keep else 1]), "logits' form"
    )


def emulate_device(model, mxfp6):
    for function in list(model.functions):
        if function.name in ("CtxScatterCB", "CtxGather", "CtxGatherCB"):
            model.functions.append(_skipping_int32_max(function))
    if mxfp6:
        operands = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
        for tensor in model.graph.initializer:
            if tensor.name in operands:
                rounded = _through_mxfp6(numpy_helper.to_array(tensor))
                tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))


def _skipping_int32_max(function):
    """Wraps the model's own body: INT32_MAX goes to a spare row of NaN, and -1 is an error."""
    name, inputs, opset = function.name, list(function.input), function.opset_import[0].version
    function.name = f"{name}Body"
    data, index = inputs[0], inputs[1 + name.endswith("CB")]
    passed = ["padded" if x == data else "redirected" if x == index else x for x in inputs]
    finish = "Slice(whole, first, last, axis)" if "Scatter" in name else "Identity(whole)"
    return onnx.parser.parse_function(f"""
        <domain: "{CLOUD}", opset_import: ["" : {opset}, "{CLOUD}" : 1]>
        {name} ({", ".join(inputs)}) => (result) {{
            zero = Constant<value = int64 {{0}}>()
            spare = Constant<value = int64 {{-1}}>()
            skip = Constant<value = int64 {{2147483647}}>()
            pads = Constant<value = int64[8] {{0, 0, 0, 0, 0, 0, 1, 0}}>()
            first = Constant<value = int64[1] {{0}}>()
            last = Constant<value = int64[1] {{-1}}>()
            axis = Constant<value = int64[1] {{2}}>()
            nothing = Constant<value = float {{0}}>()
            garbage = Div(nothing, nothing)
            padded = Pad({data}, pads, garbage)
            skipped = Equal({index}, skip)
            negative = Less({index}, zero)
            strict = Where(negative, skip, {index})
            redirected = Where(skipped, spare, strict)
            whole = {CLOUD}.{name}Body({", ".join(passed)})
            result = {finish}
        }}""")


def _through_mxfp6(weight):
    """Blocks of 32 along the axis that is summed over."""
    inputs, outputs = weight.shape
    blocks = np.pad(weight, ((0, -inputs % 32), (0, 0))).reshape(-1, 32, outputs)
    scale = 2 ** (np.floor(np.log2(np.abs(blocks).max(1, keepdims=True) + 1e-30)) - 2)
    rounded = np.clip(blocks / scale, -7.5, 7.5).astype(ml_dtypes.float6_e2m3fn).astype(np.float32)
    return (rounded * scale).reshape(-1, outputs)[:inputs].astype(np.float32)
