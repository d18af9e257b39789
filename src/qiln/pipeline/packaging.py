"""The compile stage: finds the package for an export and some options, or has a target make it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qiln.checkpoint.layout import SAVED_TOKENIZER_FILES
from qiln.errors import PackageError
from qiln.info import ModelInfo
from qiln.options import Options
from qiln.pipeline.exporting import Origin
from qiln.pipeline.lookup import find_intact
from qiln.progress import notice
from qiln.store.artifacts import Export, Package
from qiln.store.codec import encode
from qiln.store.disk import link_or_copy
from qiln.store.home import Home, cache_key
from qiln.store.manifest import as_package, read_manifest, write_manifest
from qiln.targets import get_target


@dataclass(frozen=True)
class _Plan:
    key: str
    folder: Path
    settled: Options  # to open the package with
    recorded: Options  # to keep in its manifest


def obtain_package(
    origin: Origin, options: Options, home: Home, out: Path | None
) -> tuple[Package, Options]:
    export_key = origin.key_without_download()
    if export_key and out is None and (found := _find_in_cache(export_key, options, home)):
        return found
    from qiln.store.entries import sweep_staging
    from qiln.store.publish import publish_at, publish_in_cache

    plan = _plan(origin.key(), origin.info(), options, home, out)
    sweep_staging(home)
    with home.lock(origin.key()):
        manifest = find_intact(plan.folder, "package", plan.key, home, report=True)
        if manifest is not None:
            notice(f"starting from the cached package of {manifest.model}")
        else:
            fill = partial(_fill, origin.export(), plan, home)
            if out is None:
                publish_in_cache(home, "package", plan.key, fill)
            else:
                publish_at(out, home, "package", fill)
            manifest = read_manifest(plan.folder, "package")
        return as_package(manifest), plan.settled


def _find_in_cache(export_key: str, options: Options, home: Home) -> tuple[Package, Options] | None:
    """The warm start: takes no lock, writes nothing, and needs neither checkpoint nor export."""
    for folder in home.shelf("package").glob(f"{export_key}-*"):
        with suppress(PackageError):
            # Any package of this export has the model's facts, which the options are settled by.
            manifest = read_manifest(folder, "package")
            package = as_package(manifest)
            plan = _plan(export_key, package.info, options, home, None)
            if plan.folder != folder:
                if not plan.folder.exists():
                    return None
                manifest = read_manifest(plan.folder, "package")
                package = as_package(manifest)
            if manifest.key != plan.key:
                return None
            manifest.verify(home)
            notice(f"starting from the cached package of {manifest.model}")
            return package, plan.settled
    return None


def _plan(export_key: str, info: ModelInfo, given: Options, home: Home, out: Path | None) -> _Plan:
    target = get_target(given.target)
    settled = target.settle(replace(given, target=str(given.target)), info)
    # A caller's own package keeps its run options as defaults. A cached one serves them all.
    covered = {k: v for k, v in settled.chosen().items() if out or k not in target.run_options}
    key = f"{export_key}-{cache_key(covered)}"
    recorded = settled
    if out is None:
        # The next caller may be on other CPUs, or have less memory.
        local = target.run_options & {"threads", "devices", "kv_memory"}
        recorded = Options(**{k: v for k, v in settled.chosen().items() if k not in local})
    return _Plan(key, out or home.shelf("package") / key, settled, recorded)


def _fill(export: Export, plan: _Plan, home: Home, folder: Path) -> None:
    options, name = plan.settled, export.info.name
    notice(f"compiling for {options.target}" + (f", {options.weights}" if options.weights else ""))
    for file in SAVED_TOKENIZER_FILES:
        if (export.folder / file).exists():
            (folder / file).write_bytes((export.folder / file).read_bytes())

    def link_part(key: Mapping[str, str], build: Callable[[Path], None]) -> None:
        _link_part(export, {"target": options.target, **key}, build, home, folder)

    details = get_target(options.target).compile(export, folder, options, link_part)
    fields = {
        "export": export.key,
        "options": plan.recorded.chosen(),
        "details": dict(details),
        "info": encode(export.info),
    }
    write_manifest(folder, "package", plan.key, name, fields, home)


def _link_part(
    export: Export, recipe: dict[str, str], build: Callable[[Path], None], home: Home, into: Path
) -> None:
    from qiln.store.publish import publish_in_cache

    key = f"{export.key}-{cache_key(['part', recipe])}"
    folder = home.shelf("part") / key

    def fill(staging: Path) -> None:
        build(staging)
        write_manifest(staging, "part", key, export.info.name, {"options": recipe}, home)

    manifest = find_intact(folder, "part", key, home)
    if manifest is None:
        publish_in_cache(home, "part", key, fill)
        manifest = read_manifest(folder, "part")
    else:
        notice("reusing the packed weights")
    for record in manifest.files:
        link_or_copy(folder / record.name, into / record.name)
