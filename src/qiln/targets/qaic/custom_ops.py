"""The vendor's custom ops. Each is an ONNX local function, stored in the model that calls it."""

import onnx.parser
import onnx_ir as ir

CACHE_DOMAIN = "com.qualcomm.cloud"
NORM_DOMAIN = "com.qti.aisw.onnx"

_CONSTANTS = """
    zero = Constant<value = int64 {0}>()
    one = Constant<value = int64 {1}>()
    data_shape = Shape(data)
"""
_OWN_ROWS = """
    row_count = Gather(data_shape, zero)
    rows = Range(zero, row_count, one)
    second_axis = Constant<value = int64[1] {1}>()
    batch_index = Unsqueeze(rows, second_axis)
"""
# From batch_index [B, 1] and columns [B or 1, 1, N], makes indices [B, heads, N, 3].
_INDICES = """
    head_count = Gather(data_shape, one)
    head_numbers = Range(zero, head_count, one)
    row_axes = Constant<value = int64[2] {2, 3}>()
    head_axes = Constant<value = int64[3] {0, 2, 3}>()
    column_axes = Constant<value = int64[1] {3}>()
    row_part = Unsqueeze(batch_index, row_axes)
    head_part = Unsqueeze(head_numbers, head_axes)
    column_part = Unsqueeze(columns, column_axes)
    row_and_head = Add(row_part, head_part)
    row_and_head_shape = Shape(row_and_head)
    column_grid = Expand(column_part, row_and_head_shape)
    grid_shape = Shape(column_grid)
    row_grid = Expand(row_part, grid_shape)
    head_grid = Expand(head_part, grid_shape)
    indices = Concat<axis = 3>(row_grid, head_grid, column_grid)
"""
_SCATTER = f"""
    middle_axis = Constant<value = int64[1] {{1}}>()
    columns = Unsqueeze(position_ids, middle_axis)
    {_INDICES}
    result = ScatterND(data, indices, updates)
"""
_GATHER_SLOTS = f"""
    columns = Identity(ctx_indices)
    {_INDICES}
    result = GatherND(data, indices)
"""
_GATHER = """
    first_two = Constant<value = int64[2] {0, 1}>()
    unit = Constant<value = int64[1] {1}>()
    last_axis = Constant<value = int64[1] {3}>()
    data_shape = Shape(data)
    rows_and_heads = Gather(data_shape, first_two)
    grid_shape = Concat<axis = 0>(rows_and_heads, unit)
    grid = Expand(ctx_indices, grid_shape)
    indices = Unsqueeze(grid, last_axis)
    result = GatherND<batch_dims = 2>(data, indices)
"""
_RMS_NORM = """
    two = Constant<value = float {2}>()
    small = Constant<value_float: float = @epsilon>()
    squares = Pow(hidden_states, two)
    mean_square = ReduceMean<axes = [-1]>(squares)
    padded = Add(mean_square, small)
    root = Sqrt(padded)
    scaled = Div(hidden_states, root)
    result = Mul(scaled, weight)
"""


def gathers_take_length(opset: int) -> bool:
    """The compilers that are given opset 17 know the gathers with a trailing `comp_ctx_len`."""
    return opset >= 17


def custom_op(name: str, opset: int) -> ir.Function:
    length = ", comp_ctx_len" if gathers_take_length(opset) else ""
    inputs, body = {
        "CtxScatter": ("(data, position_ids, updates)", _CONSTANTS + _OWN_ROWS + _SCATTER),
        "CtxScatterCB": ("(data, batch_index, position_ids, updates)", _CONSTANTS + _SCATTER),
        "CtxGather": (f"(data, ctx_indices{length})", _GATHER),
        "CtxGatherCB": (f"(data, batch_index, ctx_indices{length})", _CONSTANTS + _GATHER_SLOTS),
        "CustomRMSNorm": ("<epsilon> (hidden_states, weight)", _RMS_NORM),
    }[name]
    domain = NORM_DOMAIN if name == "CustomRMSNorm" else CACHE_DOMAIN
    header = f'<domain: "{domain}", opset_import: ["" : {opset}]>'
    proto = onnx.parser.parse_function(f"{header} {name} {inputs} => (result) {{ {body} }}")
    return ir.serde.deserialize_function(proto)
