"""The models that are loaded: each comes when it is asked for, and goes when it is idle."""

import ctypes
import gc
import logging
import math
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qiln.errors import CapacityError, EngineError, OptionError, QilnError
from qiln.llm import LLM
from qiln.llm.pooled import tasks_of
from qiln.progress import notice
from qiln.serve.errors import ApiError
from qiln.serve.models.catalogue import Catalogue
from qiln.serve.models.compiler import Compiler
from qiln.serve.models.listing import Listed, find_name, names_of, not_found, suited_to
from qiln.serve.models.loading import Footprint, compiled, disable_word_cache, with_suitable_options
from qiln.serve.models.model import Model, ServedModel, check_engine
from qiln.serve.models.offer import Offer
from qiln.serve.settings import ServerSettings
from qiln.serve.threads import Turns
from qiln.store.artifacts import Package
from qiln.store.manifest import as_package, read_manifest
from qiln.targets.cpu.machine import total_memory
from qiln.wording import size_text

Models = LLM | Sequence[LLM] | Mapping[str, LLM]

_MEMORY_SHARE = 0.8
_NO_DRAFT_MODEL = (None, "lookup", "off")
# A load waits this long for a busy model to fall idle. Then that one's new requests wait instead.
_PATIENCE_SECONDS = 2.0
_TIDY_SECONDS = 0.5  # after an unload, by when its last request has let go of the model too


@dataclass(eq=False)
class _Slot:
    offer: Offer
    keep_alive: float
    named: bool = False  # at the start
    loading: "Future[Model]" = field(default_factory=Future)
    model: Model | None = None
    footprint: Footprint | None = None  # from when memory is set aside for it
    holds: int = 0
    used_at: float = field(default_factory=time.monotonic)

    @property
    def stays(self) -> bool:
        """Adapters that clients have loaded would be lost with it."""
        return self.named or bool(self.model and self.model.added_adapters)

    @property
    def memory(self) -> int:
        llm = self.model.llm if self.model else None
        return self.footprint.bytes(llm) if self.footprint else 0

    @property
    def seconds_left(self) -> float:
        idle = 0 if self.holds or not self.model else time.monotonic() - self.used_at
        return math.inf if self.stays else self.keep_alive - idle

    def is_outdated(self, offer: Offer) -> bool:
        if self.named or self.model is None:
            return False
        llm = self.model.llm
        is_remade = offer.key != self.offer.key and not llm.package.key.startswith(offer.key)
        return self.offer != offer or is_remade or llm.stats().error is not None


class Hold:
    """Keeps a model from being unloaded, until it is released."""

    def __init__(self, slot: _Slot, adapter: str | None, changed: threading.Condition) -> None:
        self.loading, self._adapter, self._changed = slot.loading, adapter, changed
        self._slot: _Slot | None = slot
        slot.holds += 1

    def served(self) -> ServedModel:
        model = self.loading.result()
        return ServedModel(model, self._adapter or model.offer.adapter)

    def release(self) -> None:
        """It may be called more than once."""
        with self._changed:
            slot, self._slot = self._slot, None
            if slot:
                slot.holds, slot.used_at = slot.holds - 1, time.monotonic()
                if not slot.holds and not slot.named:
                    self._changed.notify_all()


class Pool:
    """It has either models that stay, or a catalogue to load them from."""

    def __init__(
        self,
        settings: ServerSettings,
        named: Sequence[tuple[Offer, LLM]] = (),
        catalogue: Catalogue | None = None,
    ) -> None:
        self.settings, self.catalogue, self.compiler = settings, catalogue, Compiler()
        self._budget = settings.max_memory or int(_MEMORY_SHARE * total_memory())
        self._changed = threading.Condition()  # guards the slots; nothing slow is done under it
        self._slots: dict[str, _Slot] = {}
        self._leaving: list[_Slot] = []  # they take no new request, and go after their last
        self._cores, self._admission = Turns(), Turns()
        self._suited: dict[str, tuple[Offer, dict[str, Any]]] = {}  # what compiling made of them
        self._closed = False
        for offer, llm in _distinct(named, settings):
            slot = self._slots[offer.name] = _Slot(offer, math.inf, named=True)
            slot.footprint = Footprint(llm.package, llm.options.chosen())
            slot.model = self._model(offer, llm, shares_cores=len(named) > 1)
            slot.loading.set_result(slot.model)
        if catalogue:
            threading.Thread(target=self._keep_house, name="qiln-unloading", daemon=True).start()
        elif not named:
            raise OptionError("a server needs at least one model")

    @classmethod
    def of(cls, models: "Models | Pool", settings: ServerSettings) -> "Pool":
        if isinstance(models, Pool):
            return models
        if isinstance(models, Mapping):
            return cls(settings, [(Offer(name), llm) for name, llm in models.items()])
        llms = models if isinstance(models, Sequence) else [models]
        return cls(settings, [(Offer(llm.info.name), llm) for llm in llms])

    def loaded(self) -> list[Model]:
        with self._changed:
            return [slot.model for slot in self._slots.values() if slot.model]

    def may_offer(self, task: str) -> bool:
        tasks = (tasks_of(model.llm.info, None) for model in self.loaded())
        return self.catalogue is not None or any(task in each for each in tasks)

    def check_health(self) -> None:
        with self._changed:
            for slot in self._slots.values():  # one that died on demand is simply loaded again
                if slot.model and (slot.named or slot.model.llm.stats().error is None):
                    check_engine(slot.model.llm, self.settings)

    def listed(self, *, fresh: bool = True) -> list[Listed]:
        """It reads files, so call it in a worker thread."""
        offers = self.catalogue.offers(fresh=fresh) if self.catalogue else []
        with self._changed:
            slots = dict(self._slots)
        listed: list[Listed] = []
        for offer in offers if self.catalogue else [slot.offer for slot in slots.values()]:
            entry = Listed(offer.name, offer, on_demand=self.catalogue is not None)
            slot = slots.get(offer.name)
            if slot and slot.offer == offer:
                entry.model, left = slot.model, slot.seconds_left
                entry.state, entry.memory = "loaded" if entry.model else "loading", slot.memory
                entry.expires = None if left == math.inf else time.time() + left
            listed += names_of(entry)
        return listed

    def find(self, name: str | None, task: str | None = None) -> Listed:
        """Without a name: the first model that suits `task`; on demand, the only one."""
        listed = self.listed(fresh=False)
        found = find_name(listed, name) if name else None
        if self.catalogue and not (found and found.model):
            listed = self.listed()
            found = find_name(listed, name) if name else None
        if found:
            return found
        if self.catalogue and name:
            raise not_found(name, listed, "See /v1/models, or add it with `qiln pull`.")
        suited = suited_to(listed, task)
        if name is not None and suited:
            raise not_found(name, listed, f"Ask for {suited[0].name!r}, or see /v1/models.")
        if self.catalogue and len(suited) != 1:
            raise ApiError(400, "model is missing. Name one of /v1/models.", param="model")
        return suited[0]

    def hold(self, name: str | None, task: str | None, keep_alive: float | None = None) -> Hold:
        """Starts to load the model if need be, and does not wait for that."""
        found = self.find(name, task)
        offer = found.offer
        with self._changed:
            if self._closed:
                raise ApiError(503, "The server is shutting down.")
            slot = self._slots.get(offer.name)
            if slot and slot.is_outdated(offer):
                self._retire(slot)
                slot = None
            if slot is None:
                seconds = self.settings.keep_alive if offer.keep_alive is None else offer.keep_alive
                slot = self._slots[offer.name] = _Slot(offer, seconds)
                slot.loading.set_running_or_notify_cancel()  # so no one waiter can cancel it
                load = copy_context().run  # for the log
                threading.Thread(
                    None, load, "qiln-loading", (self._load, slot), daemon=True
                ).start()
            if keep_alive is not None:
                slot.keep_alive = keep_alive
            return Hold(slot, found.adapter, self._changed)

    def unload(self, name: str | None) -> None:
        """As soon as it is idle. A model that stays is left alone."""
        offer = self.find(name).offer
        with self._changed:
            if (slot := self._slots.get(offer.name)) and not slot.stays:
                slot.keep_alive = 0
                if slot.model and not slot.holds:
                    self._retire(slot)

    def review(self) -> None:
        """For when a model may have lost its reason to stay."""
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        """Requests in progress fail."""
        with self._changed:
            self._closed = True
            models = [slot.model for slot in self._all() if slot.model]
            self._changed.notify_all()
        self.compiler.close()
        for model in models:
            model.llm.close()

    def _all(self) -> list[_Slot]:
        return [*self._slots.values(), *self._leaving]

    def _model(self, offer: Offer, llm: LLM, *, shares_cores: bool) -> Model:
        if shares_cores and llm.options.target == "cpu":
            llm.take_turns(self._cores)
        return Model(offer, llm, self.settings)

    def _load(self, slot: _Slot) -> None:
        offer, llm, began = slot.offer, None, time.monotonic()
        try:
            package, arguments = self._prepare(offer)
            with self._admission:  # in order, or small models could keep a large one out for ever
                self._make_room(slot, Footprint(package, arguments))
            llm = with_suitable_options(offer.name, arguments, offer.optional, LLM)
            disable_word_cache(llm)
            model = self._model(offer, llm, shares_cores=True)
            with self._changed:
                self._check_open()
                slot.model, slot.used_at = model, time.monotonic()
                self._changed.notify_all()
        except BaseException as error:
            if llm:
                llm.close()
            with self._changed:
                if self._slots.get(offer.name) is slot:
                    del self._slots[offer.name]
                self._changed.notify_all()
            if not isinstance(error, QilnError):
                logging.getLogger("qiln").exception("loading %s failed", offer.name)
            cause = error if isinstance(error, QilnError) else "see the server's log"
            message = f"{offer.name} cannot be loaded: {cause}"
            slot.loading.set_exception(ApiError(503, message, code="model_not_loaded"))
        else:
            notice(f"loaded {offer.name} in {time.monotonic() - began:.2f} s")
            slot.loading.set_result(model)

    def _prepare(self, offer: Offer) -> tuple[Package, dict[str, Any]]:
        """After this, opening it with those arguments compiles nothing."""
        if offer.ollama:
            offer.ollama.prepare()
        earlier, arguments = self._suited.get(offer.name, (None, {}))
        is_known = earlier == offer
        arguments = dict(arguments if is_known else offer.arguments)
        # An adapter or a draft model can need a package of its own.
        is_plain = not arguments.get("adapters") and arguments.get("speculate") in _NO_DRAFT_MODEL
        if (is_known or is_plain) and (package := compiled(arguments)):
            return package, arguments
        folder, arguments = self.compiler.compile(offer)
        self._suited[offer.name] = offer, dict(arguments)
        return as_package(read_manifest(Path(folder), "package")), arguments

    def _make_room(self, slot: _Slot, footprint: Footprint) -> None:
        needed, impatient_at = footprint.bytes(), time.monotonic() + _PATIENCE_SECONDS
        with self._changed:
            while True:
                self._check_open()
                room = self._budget - sum(each.memory for each in self._all() if each.stays)
                if needed > room:
                    raise CapacityError(
                        f"it needs {size_text(needed)} of memory, and the server has "
                        f"{size_text(max(room, 0))} for it; raise --max-memory, or choose fewer "
                        "bits with --weights"
                    )
                if not slot.holds:
                    del self._slots[slot.offer.name]  # now, or a new request would fail with it
                    raise EngineError("nobody is waiting for it any more")
                if needed <= self._budget - sum(each.memory for each in self._all()):
                    slot.footprint = footprint
                    return
                self._free(needed, also_busy=time.monotonic() > impatient_at)
                self._changed.wait(_PATIENCE_SECONDS / 4)

    def _free(self, needed: int, *, also_busy: bool) -> None:
        """Retires the models that were used longest ago, until enough are on their way out."""
        movable = [slot for slot in self._slots.values() if slot.model and not slot.stays]
        movable.sort(key=lambda slot: (slot.holds > 0, slot.keep_alive == math.inf, slot.used_at))
        for slot in movable:
            # A leaving model that is still busy is not waited for while an idle one could go.
            lingering = [each for each in self._leaving if each.holds and not slot.holds]
            counted = [*self._slots.values(), *lingering]
            if needed <= self._budget - sum(each.memory for each in counted):
                return
            if also_busy or not slot.holds:
                self._retire(slot)

    def _retire(self, slot: _Slot) -> None:
        self._leaving.append(self._slots.pop(slot.offer.name))
        self._changed.notify_all()

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("the server is shutting down")

    def _keep_house(self) -> None:
        tidy_at = math.inf
        while not self._closed:
            if self._unload_next(tidy_at):
                tidy_at = min(tidy_at, time.monotonic() + _TIDY_SECONDS)
            if time.monotonic() >= tidy_at:
                tidy_at = math.inf
                _return_memory()

    def _unload_next(self, wake_at: float) -> bool:
        """Unloads a model that is due to go, or else waits for a change."""
        with self._changed:
            waits = [wake_at - time.monotonic(), 3600.0]
            for slot in [each for each in self._slots.values() if each.model and not each.holds]:
                waits.append(slot.seconds_left)
                if waits[-1] <= 0:
                    self._retire(slot)
            if len(self._slots) > 1:  # the KV of one may have grown into another's room
                self._free(0, also_busy=False)
            going = next((slot for slot in self._leaving if not slot.holds), None)
            if going is None:
                self._changed.wait(min(waits))
                return False
        assert going.model is not None
        going.model.llm.close()
        notice(f"unloaded {going.offer.name}")
        with self._changed:
            self._leaving.remove(going)
            self._changed.notify_all()
        return True


def _distinct(
    named: Sequence[tuple[Offer, LLM]], settings: ServerSettings
) -> list[tuple[Offer, LLM]]:
    """`served_model_name` is the first one's."""
    models = list(named)
    if models and settings.served_model_name:
        models[0] = replace(models[0][0], name=settings.served_model_name), models[0][1]
    names = [name for offer, llm in models for name in {offer.name, *offer.aliases}]
    names += [name for offer, llm in models for name in llm.adapters if name != offer.adapter]
    for name in names:
        if names.count(name) > 1:
            raise OptionError(f"two models or adapters have the name {name!r}; rename one")
    return models


def _return_memory() -> None:
    """A tokenizer is many small blocks, which glibc keeps from the system unless it is asked."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
