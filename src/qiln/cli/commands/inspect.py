"""`qiln inspect`"""

import json
from argparse import ArgumentParser, Namespace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qiln.cli.flags import ANY_MODEL, HUB_NAMES, add_checkpoint_flags, given
from qiln.errors import OptionError, PackageError
from qiln.options import CHOICES
from qiln.wording import size_text

if TYPE_CHECKING:
    from qiln.info import ModelInfo
    from qiln.store.cache import Kind
    from qiln.tokenizer.tokenizer import Tokenizer

Facts = dict[str, Any]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "It checks an export's or package's files too. Example: qiln inspect gpt2"
    parser.add_argument("model", metavar="MODEL", help=ANY_MODEL)
    parser.add_argument("--json", action="store_true", help="print one JSON object, sizes in bytes")
    add_checkpoint_flags(parser, None)


def run(args: Namespace) -> int:
    from qiln.pipeline import stage_of

    stage = stage_of(args.model)
    if stage and args.revision:
        raise OptionError(f"revision applies to hub ids, but {args.model} is a local {stage}")
    facts = _artifact_facts(args.model, stage) if stage else _checkpoint_facts(args)
    print(json.dumps(facts) if args.json else _as_text(facts))
    return 0


def _checkpoint_facts(args: Namespace) -> Facts:
    from qiln.checkpoint.hub import Hub
    from qiln.pipeline import recipe_for
    from qiln.pipeline.summary import summarise
    from qiln.store.entries import disk_use, list_entries

    recipe = recipe_for(args.model, hub=Hub(**given(args, *HUB_NAMES)))
    checkpoint = recipe.checkpoint
    cached = [
        {"kind": entry.kind, "path": str(entry.folder), "bytes": disk_use([entry])}
        | _cached_measures(entry.folder, entry.kind)
        for entry in list_entries(recipe.cache)
        if entry.key.startswith(recipe.key) and entry.kind != "part"
    ]
    return {
        "kind": "checkpoint",
        "path": str(recipe.folder),
        **_model_facts(recipe.model.info, checkpoint.tokenizer, summarise(checkpoint)),
        "files": recipe.file_sizes(),
        "cached": cached,
    }


def _artifact_facts(path: str, kind: "Kind") -> Facts:
    from qiln.store.manifest import read_export, read_manifest, read_package
    from qiln.tokenizer.tokenizer import load_tokenizer

    artifact = read_package(path) if kind == "package" else read_export(path)
    manifest = read_manifest(artifact.folder, kind)
    return {
        "kind": kind,
        "path": str(artifact.folder),
        "format_version": manifest.content["version"],
        "key": manifest.key,
        **_model_facts(
            artifact.info, load_tokenizer(artifact.folder), manifest.content.get("spec", {})
        ),
        "graph_form": artifact.info.main.form,
        "adapters": [adapter.name for adapter in artifact.info.adapters],
        **({"options": manifest.content["options"]} if kind == "package" else {}),
        **_measured(manifest.content.get("details")),
        "files": {record.name: record.size for record in manifest.files},
    }


def _cached_measures(folder: Path, kind: "Kind") -> Facts:
    from qiln.store.manifest import read_manifest

    try:
        return _measured(read_manifest(folder, kind).content.get("details"))
    except PackageError:
        return {}


def _measured(details: Any) -> Facts:
    """What compiling for the CPU recorded, if this is such a package."""
    known = details if isinstance(details, dict) else {}
    return {name: known[name] for name in ("formats", "accuracy") if known.get(name)}


def _model_facts(info: "ModelInfo", tokenizer: "Tokenizer | None", spec: Any) -> Facts:
    from qiln.targets.cpu.run.resources import kv_bytes_per_token

    counts = (layer.get("count") for layer in _layers(spec))
    states = (
        {"state_bytes_per_sequence": 4 * sum(map(prod, info.main.states))}
        if info.main.states
        else {}
    )
    return {
        "model": info.name,
        "parameters": info.parameters,
        "checkpoint_type": f"{info.packed_bits}-bit" if info.packed_bits else info.weight_type,
        "layers": sum(count for count in counts if isinstance(count, int)) or len(info.main.kv),
        "vocab_size": info.vocab_size,
        "trained_context": info.trained_context,
        "max_context": info.max_context,
        "stop_ids": list(info.stop_ids),
        "tokenizer": tokenizer is not None,
        "chat_template": tokenizer is not None and tokenizer.has_chat_template,
        "kv_bytes_per_token": {kv: kv_bytes_per_token(info.main, kv) for kv in CHOICES["kv"]},
        **states,
        **({"draft_head": True} if info.has_draft_head else {}),
        "spec": spec,
    }


def _as_text(facts: Facts) -> str:
    rows = []
    for name, value in facts.items():
        if name == "spec":
            rows += _spec_rows(value)
        elif name == "files":
            rows += [("file", f"{size_text(size):>9}  {file}") for file, size in value.items()]
            rows.append(("size", f"{size_text(sum(value.values())):>9}"))
        elif name == "cached":
            for e in value:
                rows.append((f"cached {e['kind']}", f"{size_text(e['bytes']):>9}  {e['path']}"))
                rows += [(f"  {key}", _measured_text(key, e[key])) for key in _measured(e)]
        elif name in ("formats", "accuracy"):
            rows.append((name, _measured_text(name, value)))
        elif name == "kv_bytes_per_token":
            sizes = (f"{size_text(size)} in {kind}" for kind, size in value.items())
            rows.append(("kv per token", ", ".join(sizes)))
        elif name == "state_bytes_per_sequence":
            rows.append(("recurrent state", f"{size_text(value)} a sequence"))
        else:
            rows.append((name.replace("_", " "), _phrase(value)))
    return "\n".join(f"{label:<19}{text}" for label, text in rows)


def _measured_text(name: str, value: Any) -> str:
    from qiln.targets.cpu.accuracy import describe_errors, describe_formats

    try:
        return describe_formats(value) if name == "formats" else describe_errors(value)
    except (LookupError, TypeError, ValueError, AttributeError):  # another release's record
        return _phrase(value)


def _spec_rows(spec: Any) -> list[tuple[str, str]]:
    """A manifest's spec is free in form, so nothing here relies on its shape."""
    spec = spec if isinstance(spec, dict) else {}
    whole = ("family", "width", "embedding", "final_norm", "head")
    rows = [(name.replace("_", " "), _phrase(spec[name])) for name in whole if name in spec]
    for layer in _layers(spec):
        rows.append(("layer", f"{layer.get('count')} of this kind"))
        parts = ((name, part) for name, part in layer.items() if _is_on(name, part))
        rows += [(f"  {name.replace('_', ' ')}", _phrase(part)) for name, part in parts]
    return rows


def _layers(spec: Any) -> list[dict[str, Any]]:
    layers = spec.get("layers") if isinstance(spec, dict) else None
    return [each for each in layers if isinstance(each, dict)] if isinstance(layers, list) else []


def _is_on(name: str, value: Any) -> bool:
    neutral = name.endswith("scale") and value == 1
    return bool(value) and not neutral and name not in ("count", "qk_norm_per_head")


def _phrase(value: Any) -> str:
    """Leaves out the settings that are off."""
    if isinstance(value, dict):
        return " ".join(_setting(k, v) for k, v in value.items() if _is_on(k, v)) or "plain"
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _setting(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"{name}({_phrase(value)})".removesuffix("(plain)")
    return name if value is True else f"{name}={value if type(value) is int else _phrase(value)}"
