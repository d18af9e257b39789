"""Stands in for the SDK's runtime. Anything that its contract does not allow is an error."""

import enum
import json
import math
import re
from pathlib import Path

import numpy as np

_APPS = (Path(__file__).parents[3] / "versions" / "apps.xml").read_text()
_FROM_1_22 = re.search(r"[0-9.]+", _APPS)[0] >= "1.22"
_RETAINED = "_RetainedState"
_ITEM_SIZES = {"float32": 4, "float16": 2, "int64": 8, "mxint8": 1}

DEVICES = [0, 1, 2, 3]
FAULTS = {}  # a method's name -> the name of the status that it is to return
PROGRAMS = []  # every program made, in order

QStatus = enum.Enum(
    "QStatus",
    "QS_SUCCESS QS_PERM QS_AGAIN QS_NOMEM QS_BUSY QS_NODEV QS_INVAL QS_NOSPC QS_BADFD QS_TIMEDOUT "
    "QS_PROTOCOL QS_UNSUPPORTED QS_DATA_CRC_ERROR QS_DEV_ERROR QS_ERROR",
)
QLogLevel = enum.Enum("QLogLevel", "QL_DEBUG QL_INFO QL_WARN QL_ERROR")


def _status(method):
    return QStatus[FAULTS.get(method, "QS_SUCCESS")]


def _require(condition, complaint):
    if not condition:
        raise RuntimeError(complaint)


class QIDList(list):
    pass


class BufferDimensionsVecRef(list):
    pass


class QBuffer:
    def __init__(self, data):
        _require(type(data) is bytes, "QBuffer takes bytes")
        self._data, self.size = data, len(data)

    def __bytes__(self):
        return self._data


class Util:
    def getDeviceIds(self):
        return _status("getDeviceIds"), QIDList(DEVICES)


class Context:
    def __init__(self, ids=None):
        _require(ids is None or type(ids) is QIDList, "Context takes a QIDList")
        _require(set(ids or ()) <= set(DEVICES), "no such device")
        self.ids, self.log_level = list(ids or [0]), QLogLevel.QL_ERROR

    def setLogLevel(self, level):
        self.log_level = level
        return _status("setLogLevel")


class Queue:
    def __init__(self, context, device):
        _require(device == context.ids[0], "the queue belongs on the context's first device")

    def enqueue(self, execution):
        if execution.stage != "set":
            return QStatus.QS_INVAL
        execution.stage = "queued"
        return _status("enqueue")


class Qpc:
    def __init__(self, folder):
        _require(type(folder) is str, "Qpc takes a str")
        header, _, self.graph = (Path(folder) / "programqpc.bin").read_bytes().partition(b"\n")
        self.header = json.loads(header)
        self.bindings = self.header["descriptor"]["selected_set"]["bindings"]

    def getIoDescriptor(self):
        return _status("getIoDescriptor"), QBuffer(json.dumps(self.header["descriptor"]).encode())


class QAicProgramProperties:
    __slots__ = ("dataPathTimeoutMs" if _FROM_1_22 else "SubmitRetryTimeoutMs", "devMapping")

    def __init__(self):
        setattr(self, self.__slots__[0], 0)
        self.devMapping = ""


class Program:
    def __init__(self, context, device, qpc, properties):
        allowed = (None, context.ids[0]) if _FROM_1_22 and len(context.ids) == 1 else (None,)
        _require(device in allowed, "the device argument does not fit this SDK")
        _require(getattr(properties, properties.__slots__[0]) == 60000, "no timeout is set")
        mapping = ":".join(map(str, context.ids)) if len(context.ids) > 1 else ""
        _require(properties.devMapping == mapping, "devMapping must list the devices")
        self.context, self.qpc, self.device = context, qpc, device
        self.session, self.active, self.executions, self.state = None, False, 0, {}
        self.bytes_moved = 0
        PROGRAMS.append(self)

    def load(self):
        import onnxruntime

        if len(self.context.ids) != self.qpc.header["devices"]:
            return QStatus.QS_INVAL
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(self.qpc.graph, settings)
        return _status("load")

    def activate(self):
        if self.session is None or self.active:
            return QStatus.QS_INVAL
        self.active = "activate" not in FAULTS
        # Nothing promises that state starts as zeros, or survives a deactivation.
        states = (each for each in self.qpc.bindings if each["name"].endswith(_RETAINED))
        self.state = {
            each["name"].removesuffix(_RETAINED): np.full(each["dims"], np.nan, np.float32)
            for each in states
        }
        return _status("activate")

    def deactivate(self):
        if not self.active or self.executions:
            return QStatus.QS_INVAL
        self.active = False
        return _status("deactivate")


class ExecObj:
    def __init__(self, context, program):
        self._program, self.stage = program, "new"
        program.executions += 1

    def __del__(self):
        self._program.executions -= 1

    def setData(self, buffers, dims):
        bindings = self._program.qpc.bindings
        well_formed = type(buffers) is list and type(dims) is BufferDimensionsVecRef
        if not (
            self._program.active and well_formed and len(buffers) == len(dims) == len(bindings)
        ):
            return QStatus.QS_INVAL
        for binding, buffer, (itemsize, shape) in zip(bindings, buffers, dims, strict=True):
            if buffer.size > binding["size"]:
                return QStatus.QS_ERROR
            if not buffer.size and not binding["is_partial_buf_allowed"]:
                return QStatus.QS_INVAL
            expected = _ITEM_SIZES[binding["type"]]
            if buffer.size and (itemsize != expected or buffer.size != itemsize * math.prod(shape)):
                return QStatus.QS_INVAL
        self._given = [(b, list(shape)) for b, (_, shape) in zip(buffers, dims, strict=True)]
        self.stage = "set"
        return _status("setData")

    def waitForCompletion(self):
        program = self._program
        if self.stage != "queued":
            return QStatus.QS_INVAL
        choices = program.qpc.header["descriptor"]["allowed_shapes"]
        if not any(self._fits(choice["shapes"]) for choice in choices):
            return QStatus.QS_ERROR  # "No matching dimension found"
        pairs = list(zip(program.qpc.bindings, self._given, strict=True))
        feeds = dict(program.state)
        for binding, (buffer, shape) in pairs:
            program.bytes_moved += buffer.size
            if buffer.size and binding["dir"] == "input":
                values = np.frombuffer(bytes(buffer), binding["type"]).reshape(shape)
                feeds[binding["name"]] = values.astype(
                    "float32" if values.dtype.kind == "f" else "int64"
                )
        names = [each.name for each in program.session.get_outputs()]
        results = dict(zip(names, program.session.run(names, feeds), strict=True))
        program.state = {name: results[name + _RETAINED] for name in program.state}
        self._results = [
            QBuffer(results[binding["name"]].astype(binding["type"]).tobytes())
            if buffer.size and binding["dir"] == "output"
            else buffer
            for binding, (buffer, _) in pairs
        ]
        self.stage = "done"
        return _status("waitForCompletion")

    def _fits(self, shapes):
        pairs = zip(self._given, shapes, strict=True)
        return all(not buffer.size or dims == shape["dims"] for (buffer, dims), shape in pairs)

    def getData(self):
        if self.stage != "done":
            return QStatus.QS_INVAL, []
        return _status("getData"), self._results
