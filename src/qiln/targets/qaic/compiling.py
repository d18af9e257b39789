"""Writes the vendor compiler's configuration files, and runs it or leaves a script that will."""

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qiln.errors import TargetError
from qiln.graph.interface import is_cross
from qiln.options import Options
from qiln.progress import notice
from qiln.store.manifest import manifest_name
from qiln.targets.fixed.signature import RETAINED
from qiln.targets.qaic import sdk
from qiln.targets.qaic.card_options import PARTITION_FLAG, extra_flags, sliced_over

FLAT_SHAPES = "specializations.json"
NAMED_SHAPES = "specializations_named.json"
CUSTOM_IO = "custom_io.yaml"
# Prints SDK 1.21 as the sum 1 * 1000 + 21, and nothing if the version is not stated.
_READ_VERSION = (
    r"""cat "$sdk/versions/apps.xml" 2>/dev/null | tr -d ' \t\r\n' | """
    r"sed -n 's/.*<base_version>\([0-9][0-9]*\)\.\([0-9][0-9]*\).*/\1 * 1000 + \2/p'"
)


@dataclass(frozen=True)
class Job:
    options: Options
    specialisations: Sequence[Mapping[str, int]]  # prefill first
    states: Sequence[str]  # the KV inputs
    # Gives an ONNX file for each opset, and may write them into the folder that it is handed.
    graphs: Callable[[Path, set[int]], Mapping[int, Path]]
    custom_io: Path | None = None  # a caller's own file, in place of the one that `kv` gives
    package: Path = Path()  # the package's folder, from the one that the configuration goes into


def compile_or_emit(job: Job, folder: Path, into: Path) -> dict[str, Any]:
    """Leaves the configuration in `folder`, and the program in `into`. Returns what it did."""
    if job.options.emit_only:
        _write_configuration(job, folder)
        _write_script(job, folder)
        notice(f"nothing is compiled yet: run {sdk.SCRIPT} where the Cloud AI SDK is installed")
        return {"script": sdk.SCRIPT}
    compiler = sdk.find_compiler()
    if compiler is None:
        raise TargetError(
            f"the Cloud AI compiler (qaic-compile or qaic-exec) is not in {sdk.root()}/exec.\n"
            f"Install the SDK, set {sdk.ROOT_VARIABLE} to its folder, or compile with --emit-only."
        )
    if job.options.sdk_version not in (None, sdk.version()):
        raise TargetError(
            f"sdk_version is {job.options.sdk_version}, but {sdk.root()} holds "
            f"{sdk.version() or 'an unknown version'}; leave it out, or set {sdk.ROOT_VARIABLE}"
        )
    _write_configuration(job, folder)
    with tempfile.TemporaryDirectory(prefix=".qaic-", dir=folder) as scratch:
        work = Path(scratch)
        graph = job.graphs(work, {compiler.opset})[compiler.opset]
        binaries = work / sdk.PROGRAM_FOLDER  # the compiler wants to make this itself
        _run([str(compiler.path), *_arguments(job, compiler, graph, folder, binaries)], binaries)
        for made in [path for path in binaries.rglob("*") if path.is_file()]:
            kept = into / made.relative_to(binaries)
            kept.parent.mkdir(parents=True, exist_ok=True)
            os.replace(made, kept)
    return {"compiler": compiler.name, "hardware": compiler.hardware}


def _write_configuration(job: Job, folder: Path) -> None:
    def write_json(name: str, content: object) -> None:
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")

    flat = [{symbol: str(size) for symbol, size in each.items()} for each in job.specialisations]
    decodes = ["Decode"] if len(flat) == 2 else [f"Decode_{x['seq_len']}" for x in flat[1:]]
    named = zip(("Prefill", *decodes), flat, strict=True)
    write_json(FLAT_SHAPES, {"specializations": flat})
    write_json(NAMED_SHAPES, {"specializations": [{"name": n, "symbols": s} for n, s in named]})
    if job.states and job.custom_io is None:
        names = [*job.states, *(name + RETAINED for name in job.states)]
        # The host writes a source's keys and values, and cannot do so in MXINT8.
        formats = {name: "float16" if is_cross(name) else job.options.kv for name in names}
        entries = (f"- IOName: {name}\n  Precision: {kv}\n" for name, kv in formats.items())
        (folder / CUSTOM_IO).write_text("".join(entries))
    if count := sliced_over(job.options):
        ids = list(range(count))  # real ids are chosen when the program is loaded
        devices = [{"deviceId": each, "numCores": job.options.cores} for each in ids]
        slicing = {
            "connections": [{"devices": ids, "type": "p2p"}],
            "partitions": [{"name": "Partition0", "devices": devices}],
        }
        write_json(str(extra_flags(job.options)[PARTITION_FLAG]), slicing)


def _arguments(
    job: Job, compiler: sdk.Compiler, graph: Path, folder: Path, binaries: Path
) -> list[str]:
    options = job.options
    shapes = NAMED_SHAPES if compiler.named_specialisations else FLAT_SHAPES
    flags: dict[str, object] = {
        "m": graph,
        "aic-hw": True,
        "aic-hw-version": compiler.hardware,
        "network-specialization-config": folder / shapes,
        "convert-to-fp16": True,
        "retained-state": bool(job.states),
        "aic-num-cores": options.cores,
        "custom-IO-list-file": job.custom_io or (bool(job.states) and folder / CUSTOM_IO),
        "compile-only": compiler.needs_compile_only,
        "aic-binary-dir": binaries,
        "mxfp6-matmul": options.weights == "mxfp6",
        "mos": options.mos or False,
        "aic-enable-depth-first": bool(options.depth_first),
        **extra_flags(options),
    }
    if sliced_over(options):
        flags[PARTITION_FLAG] = folder / str(flags[PARTITION_FLAG])
    chosen = ((flag, value) for flag, value in flags.items() if value is not False)
    return [f"-{flag}" if value is True else f"-{flag}={value}" for flag, value in chosen]


def _run(command: Sequence[str], binaries: Path) -> None:
    name = Path(command[0]).name
    notice(f"running {name}, which can take many minutes")
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        raise TargetError(
            f"{command[0]} cannot be started ({error.strerror}); check the SDK's installation"
        ) from error
    if done.returncode == 0 and sdk.is_qpc(binaries):
        return
    # The folder of a failed compile is removed, so its log goes elsewhere.
    with tempfile.NamedTemporaryFile(prefix=f"{name}-", suffix=".log", delete=False) as log:
        log.write(os.fsencode(shlex.join(command)) + b"\n" + done.stdout)
    said = done.stdout.decode(errors="replace").strip().rpartition("\n")[2][:300]
    fault = f"ended with status {done.returncode}" if done.returncode else "made no program"
    raise TargetError(
        f"{name} {fault}: {said or 'it printed nothing'}\nIts command and output are in "
        f"{log.name}. If the model does not fit, add devices, or lower ctx_len or max_batch."
    )


def _write_script(job: Job, folder: Path) -> None:
    """The machine that will run it may have any SDK, so it chooses as `find_compiler` does."""
    graphs = job.graphs(folder, {compiler.opset for compiler in sdk.GENERATIONS.values()})
    branches = []
    for (major, minor), compiler in sdk.GENERATIONS.items():
        graph = graphs[compiler.opset]
        graph = graph.relative_to(folder) if graph.is_relative_to(folder) else graph
        arguments = _arguments(job, compiler, graph, Path(), Path(sdk.PROGRAM_FOLDER))
        command = " \\\n    ".join(['"$tool"', *map(shlex.quote, arguments), '"$@"'])
        branches.append(f'if [ "$version" -ge {major * 1000 + minor} ]; then\n  {command}\n')
    script, manifest = folder / sdk.SCRIPT, job.package / manifest_name("package")
    script.write_text(
        "#!/bin/sh\n"
        f"# Compiles this folder's graph into {sdk.PROGRAM_FOLDER}/, which must not exist yet.\n"
        'set -e\ncd "$(dirname "$0")"\n'
        f'sdk="${{{sdk.ROOT_VARIABLE}:-{sdk.USUAL_ROOT}}}"\n'
        f'tool="$sdk/exec/{sdk.QAIC_COMPILE.name}" usual=1022\n'
        f'[ -x "$tool" ] || tool="$sdk/exec/{sdk.QAIC_EXEC.name}" usual=0\n'
        f"version=$(($({_READ_VERSION}) + 0))\n"
        '[ "$version" -gt 0 ] || version=$usual\n'
        f"{'el'.join(branches)}fi\n"
        "# So that Qiln can tell which package the program belongs to.\n"
        f"[ ! -f {manifest} ] || cp {manifest} {sdk.PROGRAM_FOLDER}/{sdk.STAMP}\n",
        encoding="utf-8",
    )
    script.chmod(0o755)
