"""The compile stage: finds the package for a model and some options, or has a target make it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from qiln.errors import PackageError
from qiln.info import ModelInfo
from qiln.options import Options
from qiln.pipeline.exporting import Origin
from qiln.pipeline.lookup import find_intact, report_damage
from qiln.pipeline.sources import PackageSource
from qiln.progress import notice
from qiln.store.artifacts import Package
from qiln.store.cache import Cache, cache_key
from qiln.store.disk import link_or_copy, writing_to
from qiln.store.manifest import as_package, read_manifest, write_manifest
from qiln.targets import get_target
from qiln.targets.base import BuildPart

_OF_THIS_MACHINE = frozenset({"threads", "devices", "kv_memory"})


@dataclass(eq=False, repr=False)
class Packager:
    origin: Origin
    options: Options
    cache: Cache
    out: Path | None
    # True: the package must hold the run options too, because it will be opened by its path.
    whole: bool

    def obtain(self) -> tuple[Package, Options]:
        """Returns the package, and the options to open it with."""
        if found := self.cached():
            notice(f"starting from the cached package of {found[0].info.name}")
            return found
        from qiln.store.entries import sweep_staging

        source_key, options = self.origin.key(), self._resolve(self.origin.info())
        sweep_staging(self.cache)
        with self.cache.lock(source_key):
            if found := self._find(source_key, locked=True):
                notice(f"starting from the cached package of {found[0].info.name}")
            return found or _with_options(self._compile(options), options)

    def cached(self) -> tuple[Package, Options] | None:
        """The warm start takes no lock, and needs neither the checkpoint nor the export."""
        known = self.origin.key_without_download()
        return self._find(known, locked=False) if known else None

    def _resolve(self, info: ModelInfo) -> Options:
        target = str(self.options.target)
        return get_target(target).resolve(replace(self.options, target=target), info)

    def _find(self, source_key: str, *, locked: bool) -> tuple[Package, Options] | None:
        """A package serves every caller whose options differ from its own only in run options."""
        free = frozenset() if self.whole else get_target(self.options.target).run_options
        for folder in (
            [self.out] if self.out else self.cache.shelf("package").glob(f"{source_key}-*")
        ):
            try:
                manifest = read_manifest(folder, "package")
                package = as_package(manifest)
                if package.key != _package_key(source_key, package.asked.chosen()):
                    continue
                options = self._resolve(package.info)
                if _without(options, free) != _without(package.asked, free):
                    continue
                manifest.verify(self.cache)
            except PackageError as error:
                if locked:
                    self._discard(folder, error)
                continue
            return _with_options(package, options)
        return None

    def _discard(self, folder: Path, error: PackageError) -> None:
        from qiln.store.publish import withdraw

        report_damage(folder, "package", error)
        if self.out is None:
            with writing_to(folder):
                withdraw(folder, "package")

    def _compile(self, options: Options) -> Package:
        from qiln.store.publish import publish_at, publish_in_cache

        source = self.origin.source()
        local = get_target(options.target).run_options & _OF_THIS_MACHINE
        recorded = _without(options, frozenset() if self.whole else local)
        fill = partial(self._fill, source, options, recorded)
        if self.out is None:
            manifest = publish_in_cache(
                self.cache, "package", _package_key(source.key, recorded), fill
            )
        else:
            manifest = publish_at(self.out, self.cache, "package", fill)
        return as_package(manifest)

    def _fill(
        self, source: PackageSource, options: Options, recorded: dict[str, Any], folder: Path
    ) -> None:
        notice(f"compiling for {', '.join(filter(None, (options.target, options.weights)))}")
        source.write_tokenizer(folder)

        def link_part(key: Mapping[str, str], build: BuildPart) -> Mapping[str, Any]:
            return _link_part(source, {"target": options.target, **key}, build, self.cache, folder)

        details = get_target(options.target).compile(source, folder, options, link_part)
        source.refuse_if_changed()
        settled = {**recorded, **details.get("chosen", {})}
        fields = {"options": settled, "details": dict(details), **source.manifest_fields()}
        key = _package_key(source.key, recorded)
        write_manifest(folder, "package", key, source.info.name, fields, self.cache)


def _with_options(package: Package, options: Options) -> tuple[Package, Options]:
    """Adds what compiling chose."""
    asked = package.asked.chosen()
    chosen = {name: value for name, value in package.options.chosen().items() if name not in asked}
    return package, replace(options, **{**package.defaults, **chosen, **options.chosen()})


def _package_key(source_key: str, options: Mapping[str, Any]) -> str:
    return f"{source_key}-{cache_key(options)}"


def _without(options: Options, names: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in options.chosen().items() if name not in names}


def _link_part(
    source: PackageSource,
    recipe: dict[str, str],
    build: BuildPart,
    cache: Cache,
    into: Path,
) -> Mapping[str, Any]:
    from qiln.store.publish import publish_in_cache

    key = f"{source.key}-{cache_key(['part', recipe])}"

    def fill(staging: Path) -> None:
        fields = {"options": recipe, "details": dict(build(staging) or {})}
        source.refuse_if_changed()
        write_manifest(staging, "part", key, source.info.name, fields, cache)

    part = find_intact(cache.shelf("part") / key, "part", key, cache)
    if part is None:
        part = publish_in_cache(cache, "part", key, fill)
    else:
        notice("reusing the packed weights")
    for record in part.files:
        link_or_copy(part.folder / record.name, into / record.name)
    return part.field("details", dict[str, Any])
