"""Stands in for the SDK's descriptor messages, with JSON in place of protobuf."""

import json
from types import SimpleNamespace

BUFFER_IO_TYPE_INPUT, BUFFER_IO_TYPE_OUTPUT = "input", "output"
FLOAT_TYPE, FLOAT_16_TYPE = "float32", "float16"
INT8_TYPE, INT8_Q_TYPE, UINT8_Q_TYPE = "int8", "int8q", "uint8q"
INT16_Q_TYPE, INT32_Q_TYPE, INT32_I_TYPE, INT64_I_TYPE = "int16q", "int32q", "int32", "int64"


class IoDesc:
    def ParseFromString(self, data):
        if type(data) is not bytes:
            raise TypeError("a descriptor is parsed from bytes")
        vars(self).update(vars(json.loads(data, object_hook=lambda kw: SimpleNamespace(**kw))))
