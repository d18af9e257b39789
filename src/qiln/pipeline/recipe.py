"""Everything that a model is made from. Its key is cheap; the rest is read only when needed."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qiln.checkpoint import source
from qiln.checkpoint.hub import (
    Hub,
    Repository,
    as_downloaded,
    is_local,
    known_repository,
    open_repository,
    split_selection,
)
from qiln.checkpoint.layout import CONFIG, GENERATION, is_head, pooling_files, tokenizer_files
from qiln.checkpoint.overrides import LAYER_COUNT, checked_overrides, overridden
from qiln.checkpoint.source import Checkpoint
from qiln.errors import AdapterError, CheckpointError, OptionError, QilnError
from qiln.info import GraphForm, TokenRules
from qiln.store.cache import Cache, cache_key
from qiln.store.digests import digest_of
from qiln.store.disk import read_or_empty, try_write

if TYPE_CHECKING:
    from qiln.adapters.head import Head
    from qiln.graph.ops import BlockModel
    from qiln.tokenizer.tokenizer import Tokenizer


class Recipe:
    def __init__(
        self,
        model: Any,
        form: GraphForm,
        hub: Hub,
        cache: Cache,
        adapters: Mapping[str, Any] | None,
        config_overrides: Mapping[str, Any] | None,
        tokenizer: Any,
    ) -> None:
        self.form, self.hub, self.cache = form, hub, cache
        self._adapters = _checked_adapters(adapters)
        self._overrides = checked_overrides(config_overrides)
        self._own_tokenizer: Tokenizer | None = None
        if tokenizer is not None:
            from qiln.tokenizer.tokenizer import wrap_tokenizer

            self._own_tokenizer = wrap_tokenizer(tokenizer)
        self._source = model
        self._in_memory: Checkpoint | None = None
        self._head: Head | None = None  # then the source is its encoder
        if isinstance(model, str | os.PathLike):
            path = os.path.expanduser(model)
            self.name = os.path.basename(os.path.abspath(path)) if is_local(path) else path
            if is_head(path) and hub.revision is None:
                from qiln.pipeline.trained_head import head_and_encoder

                self._head, self._source, self.hub = head_and_encoder(path, hub)
            return
        if hub.revision is not None:
            raise OptionError("revision applies to hub ids, but this model is in memory")
        if not isinstance(model, Checkpoint):
            from qiln.checkpoint.memory import from_transformers

            model = from_transformers(model)
        self._in_memory, self.name = model, model.name

    @cached_property
    def key(self) -> str:
        """Downloads the checkpoint, if it is not on this machine."""
        return self._key_for(self._digest)

    def key_without_download(self) -> str | None:
        """A key to look in the cache with. A download that was deleted still has its old one."""
        if self._in_memory or self._at_hand or self._adapters:
            return self.key
        if is_local(self._source):
            return None
        snapshot = as_downloaded(self._source, self.hub)
        if snapshot and (names := source.files_at_hand(snapshot, self._vet)):
            return self._key_for(source.files_digest(snapshot, names, self.cache.digests))
        commit, digest = self._last_download()
        moved_on = snapshot is not None and snapshot.folder.name != commit
        return self._key_for(digest) if digest and not moved_on else None

    def source_key(self) -> str:
        """Of the checkpoint alone: the hash of a folder's files, or a hub id's commit."""
        return self._stored_key() + (self._head.digest() if self._head else "")

    def _stored_key(self) -> str:
        selection = split_selection(os.fspath(self._source))[1]
        chosen = f":{selection}" if selection else ""  # one commit has many GGUF files
        try:
            repository = open_repository(self._source, self.hub)
        except CheckpointError:
            if commit := self._last_download()[0]:  # its package may have outlived it
                return commit + chosen
            raise
        return self._digest if repository.hub is None else repository.folder.name + chosen

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """With the caller's overrides and tokenizer."""
        from qiln.checkpoint.generation import OVERRIDABLE

        checkpoint = self._stored
        changed = {k: v for k, v in self._overrides.items() if k in OVERRIDABLE}
        return replace(
            checkpoint,
            config=overridden(checkpoint.config, self._overrides),
            tokenizer=self._own_tokenizer or checkpoint.tokenizer,
            generation_config={**checkpoint.generation_config, **changed},
        )

    @cached_property
    def model(self) -> "BlockModel":
        from qiln.checkpoint.generation import token_rules
        from qiln.graph.assemble import assemble
        from qiln.models.wrappers import under_any_wrapper
        from qiln.pipeline.vetting import assembled, report_idle_overrides, vetted_translation
        from qiln.tokenizer.stop_tokens import stop_ids

        config = {**self._stored.config, GENERATION: self.checkpoint.generation_config}
        shortened = any(name in LAYER_COUNT for name in self._overrides)
        build = partial(
            assemble,
            tensors=self.checkpoint.tensors,
            name=self.name,
            form=self.form,
            drop_extra_layers=shortened,
        )
        if self._head:
            from qiln.pipeline.trained_head import assemble_with, require_same_encoder

            require_same_encoder(self._head, self.name, self._stored_key)
            build = partial(assemble_with, self._head, build, self.checkpoint.tensors)
        try:
            translation = vetted_translation(config, self._overrides)
            report_idle_overrides(translation, config, self._overrides)
            model = assembled(translation, self.checkpoint, build)
        except QilnError as error:
            if self.is_gguf:  # which has no config.json
                error.args = (str(error).replace(CONFIG, "GGUF header"),)
            raise
        stops = self.checkpoint.stop_ids(model.info.vocab_size)
        if model.info.generates:
            rules = token_rules(self.checkpoint.generation_config, stops)
            if pictures := model.info.pictures:  # in a reply, it would stand for no picture
                rules = rules or TokenRules()
                banned = (*rules.suppress_tokens, pictures.placeholder)
                rules = replace(rules, suppress_tokens=banned)
            model = replace(model, info=replace(model.info, token_rules=rules))
        if "eos_token_id" not in self._overrides:  # the caller's list is the whole list
            stops = stop_ids(stops, self.checkpoint.tokenizer, model.info.vocab_size)
        names = model.info.module_names
        if self.is_gguf and not model.info.pictures:  # for the sake of adapters
            names = under_any_wrapper(names)
        model = replace(model, info=replace(model.info, stop_ids=stops, module_names=names))
        if not self._adapters:
            return model
        from qiln.adapters.reader import read_adapter
        from qiln.graph.bake import bake_adapters
        from qiln.models.adapter_pooling import require_base_pooling
        from qiln.tokenizer.adapted import require_base_text

        hub = replace(self.hub, revision=None)  # the revision is the base model's
        adapters = {
            name: read_adapter(origin, model.info, hub=hub, drop_missing_layers=shortened)
            for name, origin in self._adapters.items()
        }
        for adapter in adapters.values():
            require_base_text(adapter, self.checkpoint.tokenizer, model.info)
            require_base_pooling(adapter.folder, model.info)
        return bake_adapters(model, adapters)

    @property
    def generates(self) -> bool:
        """Known from the config: if that is a file by itself, without fetching the weights."""
        from qiln.pipeline.vetting import vetted_translation

        hosted = None if self._in_memory or self._at_hand else self._repository
        if hosted and not source.is_gguf(hosted) and not pooling_files(hosted.files):
            config = source.fetch_config(hosted)
        else:
            config = self._stored.config
        return vetted_translation(config, self._overrides).spec.pooling is None

    @property
    def folder(self) -> Path:
        return self._files[0].folder

    def file_sizes(self) -> dict[str, int]:
        return {name: (self.folder / name).stat().st_size for name in self._files[1]}

    def refuse_if_changed(self) -> None:
        """Nothing may be filed under the key of weights that were replaced meanwhile."""
        if not self._in_memory and self._digest != self._hash_files():
            raise CheckpointError(
                f"the files of {self.name} changed while it was being read; try again"
            )

    def _key_for(self, digest: str) -> str:
        tokenizer = self._own_tokenizer and self._own_tokenizer.as_files()
        baked = [[a.name, a.digest] for a in self.model.info.adapters] if self._adapters else []
        baked += [[self._head.digest()]] if self._head else []
        return cache_key([self.name, digest, self.form, self._overrides, tokenizer, baked])

    @cached_property
    def _stored(self) -> Checkpoint:
        if self._in_memory:
            return self._in_memory
        repository, files = self._files
        if self.is_gguf:
            from qiln.pipeline.gguf import gguf_checkpoint

            return gguf_checkpoint(self.name, repository, files, self._own_tokenizer)
        from qiln.tokenizer.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(self.folder) if self._own_tokenizer is None else None
        checkpoint = source.read_checkpoint(self.name, self.folder, files, self._vet)
        return replace(checkpoint, tokenizer=tokenizer)

    @property
    def is_gguf(self) -> bool:
        return not self._in_memory and source.is_gguf(self._files[0])

    def _vet(self, config: dict[str, Any]) -> source.TensorUse:
        from qiln.pipeline.vetting import vetted_translation

        translation = vetted_translation(config, self._overrides)
        return source.TensorUse(translation.names.modules.passes_over, translation.is_of_draft_head)

    @cached_property
    def _digest(self) -> str:
        if self._in_memory:
            return self._in_memory.digest()
        digest, saved = self._hash_files(), self.cache.digests / self._digest_name
        text = f"{self.folder.name} {digest}"  # a snapshot is named for its commit
        if self._files[0].hub is not None and read_or_empty(saved) != text:
            try_write(saved, text)
        return digest

    def _hash_files(self) -> str:
        return source.files_digest(*self._files, self.cache.digests)

    def _last_download(self) -> tuple[str, str]:
        """The commit and the digest that this hub id had when it was last read, if ever."""
        commit, _, digest = read_or_empty(self.cache.digests / self._digest_name).partition(" ")
        return commit, digest

    @property
    def _digest_name(self) -> str:
        return f"hub-{digest_of([os.fspath(self._source), self.hub.revision or 'main'])}"

    @cached_property
    def _at_hand(self) -> tuple[Repository, list[str]] | None:
        repository = known_repository(self._source, self.hub)
        names = repository and source.files_at_hand(repository, self._vet)
        return (repository, names) if repository and names else None

    @cached_property
    def _files(self) -> tuple[Repository, list[str]]:
        if self._at_hand:
            return self._at_hand
        repository = self._repository
        is_converted = not source.is_gguf(repository) and "tokenizer.json" not in repository.files
        if is_converted and self._own_tokenizer is None:  # that may need an extra, so try it first
            from qiln.tokenizer.tokenizer import load_tokenizer

            self._vet(source.fetch_config(repository))
            repository.fetch(tokenizer_files(repository.files))
            load_tokenizer(repository.folder)
        return repository, source.fetch_checkpoint(repository, self._vet)

    @cached_property
    def _repository(self) -> Repository:
        return open_repository(self._source, self.hub)


def _checked_adapters(adapters: Mapping[str, Any] | None) -> dict[str, Any]:
    if adapters and not isinstance(adapters, Mapping):
        raise OptionError("adapters maps each name to a folder or hub id")
    for name in adapters or ():
        if not isinstance(name, str) or not name:
            raise AdapterError(f"an adapter's name must be text, not {name!r}")
    return dict(adapters or {})
