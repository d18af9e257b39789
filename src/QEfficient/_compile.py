"""`QEfficient.compile`: from an ONNX file to `<qpc_path>/qpcs`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from QEfficient._active_adapter import read_active_adapter, write_active_adapter
from QEfficient._errors import MissingFileError, UsageError
from QEfficient._package import EXPORT_AGAIN, QPC_FOLDER, write_records
from QEfficient._target import CompileSettings, PathLike, choose_target, qeff_home
from qiln.checkpoint.files import read_text
from qiln.errors import OptionError, PackageError
from qiln.options import CHOICES
from qiln.pipeline import prepare
from qiln.progress import notice
from qiln.store.manifest import as_export, manifest_name, read_manifest


def compile(
    onnx_path: PathLike,
    qpc_path: PathLike,
    num_cores: int,
    device_group: list[int] | None = None,
    aic_enable_depth_first: bool = False,
    mos: int = -1,
    batch_size: int = 1,
    prompt_len: int = 32,
    ctx_len: int = 128,
    mxfp6: bool = True,
    mxint8: bool = False,
    custom_io_file_path: PathLike | None = None,
    full_batch_size: int | None = None,
    *,
    target: str | None = None,
    num_speculative_tokens: int | list[int] | None = None,
    **compiler_options: Any,
) -> str:
    """Returns the package's folder. Other files in `qpc_path` are left alone."""
    card_options = {"mos": mos, "aic_enable_depth_first": aic_enable_depth_first}
    settings = CompileSettings(
        num_cores,
        device_group,
        batch_size,
        full_batch_size,
        prompt_len,
        ctx_len,
        mxfp6,
        "mxint8" if mxint8 else "float16",
        num_speculative_tokens,
        {**card_options, **compiler_options},
    )
    folder = compile_onnx(onnx_path, qpc_path, settings, choose_target(target), custom_io_file_path)
    return str(folder)


def compile_onnx(
    onnx_path: PathLike,
    qpc_path: PathLike,
    settings: CompileSettings,
    target: str,
    custom_io: PathLike | None = None,
) -> Path:
    onnx, folder = Path(onnx_path).expanduser(), Path(qpc_path).expanduser() / QPC_FOLDER
    for path in (onnx, custom_io):
        if path is not None and not Path(path).exists():
            raise MissingFileError(f"there is no file {path}; check the path")
    form = _graph_form(onnx)
    if form is None:
        return _compile_foreign(onnx, folder, settings, target, custom_io)
    settings = _fitted(settings, form, onnx)
    if custom_io is not None:
        settings = replace(settings, kv=_kv_precision(Path(custom_io), settings.kv))
    with qeff_home():
        package, options = prepare(onnx, settings.options(target), out=folder)
    write_records(package, options, settings)
    write_active_adapter(folder, read_active_adapter(onnx if onnx.is_dir() else onnx.parent))
    return folder


def _fitted(settings: CompileSettings, form: str, onnx: Path) -> CompileSettings:
    """Refuses what this form of graph cannot do. A cacheless one's window is `prompt_len`."""
    if form == "slots" and settings.full_batch_size is None:
        raise UsageError(f"{onnx} was exported for continuous batching; give full_batch_size")
    if form != "slots" and settings.full_batch_size is not None:
        raise OptionError(
            f"{onnx} was exported without continuous batching; "
            "leave full_batch_size out, or export again with it"
        )
    if form == "cacheless":
        if settings.draft_lengths:
            raise OptionError("num_speculative_tokens needs a graph with a KV cache (kv=True)")
        return replace(settings, ctx_len=settings.prompt_len)
    return settings


def _graph_form(onnx: Path) -> str | None:
    """None for a file that another tool made."""
    folder = onnx if onnx.is_dir() else onnx.parent
    if onnx.is_file() and not (folder / manifest_name("export")).exists():
        return None
    export = as_export(read_manifest(folder, "export"))
    return export.info.main.form if onnx.is_dir() or export.onnx.name == onnx.name else None


def _compile_foreign(
    onnx: Path, folder: Path, settings: CompileSettings, target: str, custom_io: PathLike | None
) -> Path:
    if target != "qaic":
        raise PackageError(
            f"Qiln did not export {onnx}, so only a card can take it; {EXPORT_AGAIN}"
        )
    from qiln.targets.qaic import foreign

    options = _fitted(settings, foreign.graph_form(onnx), onnx).options(target)
    foreign.compile_onnx(
        onnx, folder.parent, options, None if custom_io is None else Path(custom_io)
    )
    return folder


def _kv_precision(custom_io: Path, by_flag: str) -> str:
    """The file is a YAML list of IOName and Precision pairs, which a pattern can read."""
    text = re.sub(r"#.*", "", read_text(custom_io))
    precisions = {
        found[1]
        for entry in re.split(r"(?m)^\s*-\s|}", text)
        if re.search(r"IOName\W+past_", entry) and (found := re.search(r"Precision\W+(\w+)", entry))
    }
    if len(precisions) != 1 or not precisions <= set(CHOICES["kv"]):
        raise OptionError(
            f"{custom_io} must give every past_key and past_value the same Precision, float16 or "
            f"mxint8; it gives {', '.join(sorted(precisions)) or 'none'}"
        )
    if by_flag == "mxint8" and by_flag not in precisions:
        notice(f"{custom_io} sets the KV precision, so mxint8 has no effect")
    return precisions.pop()
