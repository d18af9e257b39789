"""What a server can offer: the models on this machine, as the config file and flags set them."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qiln.checkpoint.hub import is_local
from qiln.errors import OptionError
from qiln.pipeline.library import Stored, from_url, full_name, name_hint, stored_models
from qiln.progress import notice
from qiln.serve.models.config import Config, ModelConfig
from qiln.serve.models.offer import Offer
from qiln.serve.models.ollama_store import ollama_offers
from qiln.store.library import source_of

_FRESH_SECONDS = 1.0


def on_this_machine() -> dict[str, Offer]:
    offers = {model.name: _stored_offer(model) for model in stored_models()}
    for offer in ollama_offers():
        offers.setdefault(offer.name, offer)
    return offers


def _stored_offer(model: Stored) -> Offer:
    record = model.record
    arguments: dict[str, Any] = {"model": record.source, "offline": True}
    if stand_in := model.stand_in:
        arguments["model"] = stand_in
    elif model.files or not (package := model.package):
        chosen = {name: getattr(record, name) for name in ("cache_dir", "revision", "weights")}
        arguments |= {name: value for name, value in chosen.items() if value}
    else:  # the package has outlived its source
        arguments["model"] = str(package.folder)
    key = record.keys[-1] if record.keys else ""
    return Offer(model.name, arguments, frozenset({"weights"}), source=record.source, key=key)


class Catalogue:
    def __init__(
        self, config: Config | None = None, flags: Mapping[str, Any] | None = None
    ) -> None:
        """`flags` are arguments of `LLM` for every model. Refuses a config's unknown names."""
        self._config, self._flags = config or Config(), flags or {}
        self._offers, self._read_at = self._read(strict=True) if config else [], 0.0

    def offers(self, *, fresh: bool = True) -> list[Offer]:
        """Without `fresh`, they may be a moment old."""
        if fresh or time.monotonic() - self._read_at > _FRESH_SECONDS:
            self._offers, self._read_at = self._read(strict=False), time.monotonic()
        return self._offers

    def named(self, name: str) -> Offer:
        """A model that the operator names, and that clients then call by that name."""
        hub_id, revision = from_url(name)
        offers = [] if revision else self.offers()
        if is_local(name):  # a path is itself, but the config file may have settings for it
            same = [offer for offer in offers if offer.source == source_of(name)]
            if any(offer.name == name and offer not in same for offer in offers):
                notice(f"serving the path ./{name}, and not the listed model of that name")
            # A table that names it as its `model` is a variant, which goes by its own name.
            tables = self._config.models.items()
            variants = {key for key, entry in tables if "model" in entry.arguments}
            known = [offer for offer in same if offer.name not in variants]
        else:
            names = {each: offer for offer in offers for each in (offer.name, *offer.aliases)}
            full = _meant(hub_id, list(names))
            known = [names[full]] if full else []
        if not known:
            arguments = {"model": name if is_local(name) else hub_id}
            arguments |= {"revision": revision} if revision else {}
            return Offer(name, arguments, source=source_of(hub_id)).sharing(self._flags)
        aliases = tuple(alias for alias in known[0].aliases if alias != name)
        return replace(self._downloadable(known[0]), name=name, aliases=aliases)

    def for_pull(self, source: str) -> dict[str, Any]:
        """The arguments with which a client's pull fetches it."""
        taken = ("token", "cache_dir", "offline", "weights")
        return {"model": source, **{k: v for k, v in self._flags.items() if k in taken}}

    def _read(self, *, strict: bool) -> list[Offer]:
        config, found = self._config, on_this_machine()
        offers: dict[str, Offer] = {}
        for name, entry in config.models.items():
            try:
                with config.at("models", name):
                    offer = self._configured(name, entry, found)
                    if offers.setdefault(offer.name, offer) is not offer:
                        raise OptionError(f"{offer.name} has a table already")
            except OptionError:
                if strict:
                    raise
        for name, offer in found.items():
            offers.setdefault(name, offer.sharing(self._flags))
        for alias, target in config.aliases.items():
            try:
                with config.at("aliases", alias):
                    if (full := full_name(target, offers)) is None:
                        raise OptionError(_unknown(target, list(offers)))
                    if alias in offers:
                        raise OptionError("a model has this name already")
                    offers[full] = replace(offers[full], aliases=(*offers[full].aliases, alias))
            except OptionError:
                if strict:
                    raise
        taken = set(offers) | set(config.aliases)
        for name, entry in config.models.items() if strict else ():
            for adapter in entry.arguments.get("adapters", ()):
                with config.at("models", name, "adapters", adapter):
                    if adapter in taken:
                        raise OptionError("a model or another adapter has this name; rename one")
                taken.add(adapter)
        return list(offers.values())

    def _configured(self, name: str, entry: ModelConfig, found: Mapping[str, Offer]) -> Offer:
        arguments = dict(entry.arguments)
        source = arguments.pop("model", None)
        wanted = source or name
        if not os.path.isabs(wanted) and (full := _meant(wanted, list(found))):
            offer = replace(self._downloadable(found[full]), name=name if source else full)
        elif is_local(wanted) or wanted.partition(":")[0].count("/") == 1:
            offer = Offer(name, {"model": source_of(wanted)}, source=source_of(wanted))
        else:
            raise OptionError(_unknown(wanted, list(found)))
        return replace(
            offer.sharing(self._flags).given(arguments),
            sampling={**offer.sampling, **entry.sampling},
            system=offer.system if entry.system is None else entry.system,
            keep_alive=entry.keep_alive,
        )

    def _downloadable(self, offer: Offer) -> Offer:
        """For a model that the operator has named."""
        arguments = {name: value for name, value in offer.arguments.items() if name != "offline"}
        if not os.path.isabs(offer.source) and not is_local(offer.source):
            arguments["model"] = offer.source
        arguments |= {k: v for k, v in self._flags.items() if k in ("offline", "cache_dir")}
        return replace(offer, arguments=arguments)


def _meant(name: str, known: Sequence[str]) -> str | None:
    """For the operator, owner/name is a hub id in its own right, and never short for another."""
    full = full_name(name, known)
    return None if "/" in name and full not in (name, f"{name}:latest") else full


def _unknown(name: str, known: Sequence[str]) -> str:
    advice = "; pull it, or give it a table with model = its hub id (owner/name) or path"
    return f"there is no model {name!r}{name_hint(name, known) or advice}"
