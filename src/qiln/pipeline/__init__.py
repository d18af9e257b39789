"""From a checkpoint to an export or a package, starting at the latest stage that is cached.

A model is a hub id, the path of a checkpoint, export or package, a `Checkpoint`, or a transformers
model in memory. `cache_dir` is where the hub's downloads go; for Qiln's own cache, see `Cache`.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from qiln.checkpoint.hub import Hub
from qiln.checkpoint.weights import INDEX_FILE, SINGLE_FILE
from qiln.errors import OptionError, UnsuitedOption
from qiln.info import GraphForm
from qiln.options import Options
from qiln.pipeline.exporting import Exporter, FinishedExport, LatestStage, Origin
from qiln.pipeline.packaging import Packager
from qiln.pipeline.recipe import Recipe
from qiln.pipeline.sources import ONNX_NAME
from qiln.store.artifacts import Package
from qiln.store.cache import Cache, Kind, StrPath
from qiln.store.library import Library
from qiln.store.manifest import claim_name, manifest_name, read_export, read_package
from qiln.targets import get_target

__all__ = [
    "cached_package",
    "compile",
    "content_key",
    "export",
    "prepare",
    "recipe_for",
    "stage_of",
]


def export(
    model: Any,
    out: StrPath | None = None,
    *,
    continuous_batching: bool = False,
    kv_cache: bool = True,
    adapters: Mapping[str, Any] | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    token: str | None = None,
    revision: str | None = None,
    cache_dir: StrPath | None = None,
    offline: bool | None = None,
) -> Path:
    """Writes the model as ONNX, and returns the .onnx file.

    `out` is a folder, or a path that ends in .onnx. Without it, the export goes into the cache.
    """
    if stage := stage_of(model):
        raise OptionError(f"{model} is already a Qiln {stage}; export takes a checkpoint or hub id")
    folder, onnx_name = _folder(out), ONNX_NAME
    if folder is not None and folder.suffix == ".onnx" and not folder.is_dir():
        folder, onnx_name = folder.parent, folder.name
    form = _form(continuous_batching, kv_cache)
    hub = Hub(token, revision, cache_dir, offline)
    recipe = Recipe(model, form, hub, Cache(), adapters, config_overrides, tokenizer)
    return Exporter(recipe, folder, onnx_name).obtain().onnx


def recipe_for(
    model: Any,
    *,
    continuous_batching: bool = False,
    kv_cache: bool = True,
    adapters: Mapping[str, Any] | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    hub: Hub | None = None,
) -> Recipe:
    """What `export` would work from, for callers that want its key or graph but no files."""
    form = _form(continuous_batching, kv_cache)
    return Recipe(model, form, hub or Hub(), Cache(), adapters, config_overrides, tokenizer)


def compile(
    onnx: Any,
    out: StrPath | None = None,
    *,
    adapters: Mapping[str, Any] | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    token: str | None = None,
    revision: str | None = None,
    cache_dir: StrPath | None = None,
    offline: bool | None = None,
    **options: Any,
) -> Path:
    """Compiles an export, or any model, into `out` or the cache. Returns the package's folder."""
    stage = stage_of(onnx)
    if stage == "package":
        raise OptionError(f"{onnx} is already a package; compile takes an export or a checkpoint")
    if stage and tokenizer is not None:
        raise OptionError(f"{onnx} is a finished export; for tokenizer, give its checkpoint")
    package, _ = prepare(
        onnx,
        Options.parse(**options),
        hub=Hub(token, revision, cache_dir, offline),
        adapters=adapters,
        config_overrides=config_overrides,
        tokenizer=tokenizer,
        out=out,
        keep_run_options=True,
    )
    return package.folder


def prepare(
    model: Any,
    options: Options,
    *,
    hub: Hub | None = None,
    adapters: Mapping[str, Any] | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    out: StrPath | None = None,
    form: GraphForm | None = None,
    keep_run_options: bool = False,
    keep_export: bool = False,
) -> tuple[Package, Options]:
    """Returns a package, and the options to open it with. `adapters` are baked into it.

    `tokenizer` replaces a checkpoint's own. An export or package keeps the one that it has.
    With `out` or `keep_run_options`, the package records the run options as its defaults.
    With `keep_export`, compiling a checkpoint also leaves its export in the cache.
    """
    hub, cache, stage = hub or Hub(), Cache(), stage_of(model)
    given = {"adapters": adapters, "config_overrides": config_overrides, "revision": hub.revision}
    for name, value in given.items():
        if stage and value:
            raise OptionError(f"{model} is a finished {stage}; for {name}, give its checkpoint")
    if stage == "package":
        package = read_package(model)
        return _with_stops_of(tokenizer, package), _options_for(package, options)
    origin: Origin
    if stage == "export":
        origin = FinishedExport(read_export(model))
    else:
        form = form or get_target(options.target).graph_form(options)
        recipe = Recipe(model, form, hub, cache, adapters, config_overrides, tokenizer)
        origin = Exporter(recipe) if keep_export else LatestStage(recipe)
    package, options = Packager(
        origin, options, cache, _folder(out), keep_run_options or out is not None
    ).obtain()
    is_itself = not (adapters or config_overrides or hub.revision or out) and tokenizer is None
    if is_itself and isinstance(model, str | os.PathLike):
        downloads = hub.cache_dir and os.path.abspath(hub.downloads())
        Library(cache).note(model, package.key, **({"cache_dir": downloads} if downloads else {}))
    return _with_stops_of(tokenizer if stage else None, package), options


def cached_package(
    model: StrPath, options: Options, hub: Hub, config_overrides: Mapping[str, Any] | None = None
) -> Package | None:
    """What `prepare` would return, if it would compile nothing."""
    cache, stage = Cache(), stage_of(model)
    if stage == "package":
        return read_package(model)
    origin: Origin
    if stage == "export":
        origin = FinishedExport(read_export(model))
    else:
        form = get_target(options.target).graph_form(options)
        origin = LatestStage(Recipe(model, form, hub, cache, None, config_overrides, None))
    found = Packager(origin, options, cache, None, False).cached()
    return found[0] if found else None


def content_key(model: StrPath, hub: Hub) -> str:
    """Changes when the model's files do. It fetches no weights, and compiles nothing."""
    if stage := stage_of(model):
        return (read_package(model) if stage == "package" else read_export(model)).key
    return recipe_for(model, hub=hub).source_key()


def stage_of(model: Any) -> Kind | None:
    """Whether a path holds an export or a package. None: it may be a checkpoint."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        return None
    path = os.path.expanduser(model)
    kinds: tuple[Kind, ...] = ("package", "export")
    if not any(os.path.exists(os.path.join(path, name)) for name in (SINGLE_FILE, INDEX_FILE)):
        for kind in kinds:
            marks = (manifest_name(kind), claim_name(kind))
            if any(os.path.exists(os.path.join(path, mark)) for mark in marks):
                return kind
    return "export" if path.endswith(".onnx") and not os.path.isdir(path) else None


def _with_stops_of(tokenizer: Any, package: Package) -> Package:
    """Adds the stop tokens of a caller's tokenizer."""
    if tokenizer is None:
        return package
    from qiln.tokenizer.stop_tokens import stop_ids
    from qiln.tokenizer.tokenizer import wrap_tokenizer

    stops = stop_ids(package.info.stop_ids, wrap_tokenizer(tokenizer), package.info.vocab_size)
    return replace(package, info=replace(package.info, stop_ids=stops))


def _options_for(package: Package, requested: Options) -> Options:
    target, chosen = get_target(package.options.target), requested.chosen()
    for name, value in chosen.items():
        compiled = getattr(package.options, name)
        if name not in target.run_options and value != compiled:
            had = f"without {name}" if compiled is None else f"with {name}={compiled!r}"
            raise UnsuitedOption(
                f"the package in {package.folder} was compiled {had}; "
                f"leave {name} out, or compile it again with {name}={value!r}",
                name,
            )
    return target.resolve(replace(package.options, **chosen), package.info)


def _form(continuous_batching: bool, kv_cache: bool) -> GraphForm:
    if continuous_batching and not kv_cache:
        raise OptionError("continuous batching needs the KV cache; leave one of the two out")
    return "slots" if continuous_batching else "plain" if kv_cache else "cacheless"


def _folder(out: StrPath | None) -> Path | None:
    if out is not None and not os.fspath(out):
        raise OptionError("out is empty; name a folder, or leave it out to use the cache")
    return None if out is None else Path(out).expanduser().absolute()
