"""Stands in for qaic-compile and qaic-exec."""

import json
import math
import re
from pathlib import Path

import onnx
import yaml

from tests.support.qaic.graph_rules import KEEP, RETAINED, check_graph, emulate_device, require

SWITCHES = {"aic-hw", "convert-to-fp16", "retained-state", "mxfp6-matmul", "aic-enable-depth-first"}
SWITCHES |= {"allow-mxint8-mdp-io", "sub-functions"}
SETTINGS = {"m", "aic-hw-version", "network-specialization-config", "aic-num-cores", "mos"}
SETTINGS |= {"custom-IO-list-file", "aic-binary-dir", "mdp-load-partition-config"}
SETTINGS |= {"stats-level", "ols"}  # examples of what callers add
MANDATORY = {"m", "aic-hw", "aic-hw-version", "convert-to-fp16", "aic-num-cores", "aic-binary-dir"}
MANDATORY |= {"network-specialization-config"}
ITEM_SIZES = {"float32": 4, "float16": 2, "int64": 8, "mxint8": 1}


def read_flags(arguments, version):
    flags, old = {}, {"compile-only"} if version < "1.22" else set()
    for argument in arguments:
        found = re.fullmatch(r"-([a-zA-Z][\w-]*)(?:=(.+))?", argument, re.DOTALL)
        require(found and found[1] not in flags, f"malformed or repeated flag {argument}")
        require(found[1] in (SETTINGS if found[2] else SWITCHES | old), f"unknown flag {argument}")
        flags[found[1]] = found[2] or True
    require(not (missing := (MANDATORY | old) - flags.keys()), f"missing {sorted(missing)}")
    hardware = {"1.21": ["ai100"], "1.22": ["ai100", "ai200"]}.get(version, ["2.0"])
    require(flags["aic-hw-version"] in hardware, f"the hardware version must be in {hardware}")
    cores = int(flags["aic-num-cores"])
    require(1 <= cores <= 16, "1 to 16 cores")
    require(1 <= int(flags.get("mos", 1)) <= cores, "mos is from 1 to the core count")
    require(not Path(flags["aic-binary-dir"]).exists(), "the binary folder exists already")
    return flags


def read_specializations(path, version, symbols):
    entries = json.loads(Path(path).read_text())["specializations"]
    if version >= "1.22":
        require(all(each.keys() == {"name", "symbols"} for each in entries), "use the named form")
        names = [each["name"] for each in entries]
        require(names[0] == "Prefill" and len(set(names)) == len(names), "names")
        entries = [each["symbols"] for each in entries]
    for entry in entries:
        require("symbols" not in entry, "use the flat form")
        require(entry.keys() == symbols, f"a specialization must set {sorted(symbols)}")
        require(all(type(value) is str for value in entry.values()), "values are strings")
    require(all(entries.count(entry) == 1 for entry in entries), "duplicates")
    prefill, decodes = entries[0], entries[1:] or entries
    require(KEEP in symbols or len(entries) <= 2, "one decode shape")
    require(prefill.get(KEEP, "1") == "1", "prefill keeps one row of logits")
    for decode in decodes if "ctx_len" in symbols else ():
        require(decode["seq_len"] == decode.get(KEEP, "1"), "decode scores each of its tokens")
        free = {"seq_len", KEEP} | ({"batch_size"} if "full_batch_size" in symbols else set())
        require(all(prefill[x] == decode[x] for x in symbols - free), "the cache keeps its shape")
        if "full_batch_size" in symbols:
            rows = prefill["batch_size"], decode["batch_size"]
            require(rows == ("1", decode["full_batch_size"]), "prefill has one row, decode all")
    return [{key: int(value) for key, value in entry.items()} for entry in entries]


def read_precisions(flags, states):
    require(bool(states) == ("retained-state" in flags), "-retained-state goes with a KV cache")
    if not states:
        return {}
    require("custom-IO-list-file" in flags, "the KV cache needs a custom-IO file")
    entries = yaml.safe_load(Path(flags["custom-IO-list-file"]).read_text())
    require(all(each.keys() == {"IOName", "Precision"} for each in entries), "custom-IO keys")
    precisions = {each["IOName"]: each["Precision"] for each in entries}
    require(list(precisions) == states + [name + RETAINED for name in states], "custom-IO names")
    own = {kind for name, kind in precisions.items() if "_cross." not in name or kind != "float16"}
    require(own in ({"float16"}, {"mxint8"}), "custom-IO precision")
    return precisions


def read_device_count(flags):
    if "mdp-load-partition-config" not in flags:
        return 1
    config = json.loads(Path(flags["mdp-load-partition-config"]).read_text())
    ids = list(range(len(config["partitions"][0]["devices"])))
    devices = [{"deviceId": each, "numCores": int(flags["aic-num-cores"])} for each in ids]
    require(2 <= len(ids) <= 16, "slicing spans 2 to 16 devices")
    require(config["partitions"] == [{"name": "Partition0", "devices": devices}], "partitions")
    require(config["connections"] == [{"devices": ids, "type": "p2p"}], "connections")
    return len(ids)


def describe(graph, specializations, precisions):
    bindings, shapes = [], []
    for index, value in enumerate([*graph.input, *graph.output]):
        tensor = value.type.tensor_type
        kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        kind = precisions.get(value.name, kind)
        choices = [
            [symbols[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
            for symbols in specializations
        ]
        largest = max(choices, key=math.prod)  # which one a card shows is not known
        binding = {"name": value.name, "index": index, "type": kind, "dims": largest}
        binding["dir"] = "input" if index < len(graph.input) else "output"
        binding["size"] = math.prod(largest) * ITEM_SIZES[kind]
        binding["is_partial_buf_allowed"] = value.name in precisions
        bindings.append(binding)
        shapes.append([{"type": kind, "dims": dims} for dims in choices])
    allowed = [{"shapes": list(choice)} for choice in zip(*shapes, strict=True)]
    allowed.reverse()  # no order is promised, so give the one that is least expected
    return {"selected_set": {"bindings": bindings}, "allowed_shapes": allowed}


def compile_graph(root, name, *arguments):
    with (Path(root) / "calls.jsonl").open("a") as log:
        log.write(json.dumps([name, *arguments]) + "\n")
    version = re.search(r"[0-9]+\.[0-9]+", (Path(root) / "versions" / "apps.xml").read_text())[0]
    flags = read_flags(arguments, version)
    model = check_graph(flags["m"], opset=17 if version >= "1.21" else 13)
    inputs = model.graph.input
    symbols = {dim.dim_param for each in inputs for dim in each.type.tensor_type.shape.dim} - {""}
    specializations = read_specializations(flags["network-specialization-config"], version, symbols)
    precisions = read_precisions(flags, [x.name for x in inputs if x.name.startswith("past_")])
    header = {
        "descriptor": describe(model.graph, specializations, precisions),
        "devices": read_device_count(flags),
    }
    emulate_device(model, mxfp6="mxfp6-matmul" in flags)
    folder = Path(flags["aic-binary-dir"])
    folder.mkdir()
    program = json.dumps(header).encode() + b"\n" + model.SerializeToString()
    (folder / "programqpc.bin").write_bytes(program)
