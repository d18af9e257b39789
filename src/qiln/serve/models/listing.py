"""The names that a server answers to, and how a request's name is found among them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from qiln.errors import AdapterError
from qiln.pipeline.library import full_name, name_hint
from qiln.serve.errors import ApiError
from qiln.serve.models.description import Abilities, Summary, abilities, summary
from qiln.serve.models.model import Model
from qiln.serve.models.offer import Offer


@dataclass(eq=False)
class Listed:
    """A model, an alias or an adapter, as it was when the list was made."""

    name: str
    offer: Offer
    adapter: str | None = None
    on_demand: bool = True
    state: str = "unloaded"  # or "loading", or "loaded"
    model: Model | None = None
    memory: int = 0
    expires: float | None = None  # in Unix time; None: it stays

    @property
    def is_alias(self) -> bool:
        return self.adapter is None and self.name != self.offer.name

    @cached_property
    def abilities(self) -> Abilities:
        llm = self.model.llm if self.model else None
        try:
            return abilities(self.offer, llm, self.adapter or self.offer.adapter)
        except AdapterError:  # it has been unloaded meanwhile
            return abilities(self.offer)

    @cached_property
    def summary(self) -> Summary:
        return summary(self.offer, self.model.llm if self.model else None)


def names_of(model: Listed) -> Iterator[Listed]:
    """The model itself, its adapters and its aliases."""
    yield model
    for adapter in (model.model or model.offer).adapters:
        yield replace(model, name=adapter, adapter=adapter)
    for alias in model.offer.aliases:
        yield replace(model, name=alias)


def find_name(listed: Sequence[Listed], name: str) -> Listed | None:
    by_name = {each.name: each for each in reversed(listed)}
    full = full_name(name[:1000], [each.name for each in listed])
    return None if full is None else by_name[full]


def suited_to(listed: Sequence[Listed], task: str | None) -> list[Listed]:
    """The models that are made for the task, or else those that can do it, or else all."""
    models = [each for each in listed if each.name == each.offer.name]
    able = [each for each in models if task in each.abilities.tasks]
    return [each for each in able if each.abilities.tasks[0] == task] or able or models


def not_found(name: str, listed: Sequence[Listed], advice: str) -> ApiError:
    hint = name_hint(name, [each.name for each in listed])
    message = f"There is no model {name[:300]!r}{hint or '.'} {advice}"
    return ApiError(404, message, param="model", code="model_not_found")
