"""The models of a server, and which of them requests are using."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from qiln.errors import OptionError
from qiln.llm import LLM
from qiln.llm.pooled import tasks_of
from qiln.serve.errors import ApiError
from qiln.serve.models.model import Model, ServedModel
from qiln.serve.models.offer import Offer
from qiln.serve.settings import ServerSettings
from qiln.serve.threads import Turns

Models = LLM | Sequence[LLM] | Mapping[str, LLM]


def name_models(models: Models, settings: ServerSettings) -> dict[str, LLM]:
    """`served_model_name` is the first one's."""
    if isinstance(models, Mapping):
        named = list(models.items())
    else:
        named = [(m.info.name, m) for m in (models if isinstance(models, Sequence) else [models])]
    if not named:
        raise OptionError("a server needs at least one model")
    named[0] = (settings.served_model_name or named[0][0], named[0][1])
    names = [name for own, llm in named for name in (own, *llm.adapters)]
    for name in names:
        if names.count(name) > 1:
            raise OptionError(f"two models or adapters have the name {name!r}; rename one")
    return dict(named)


class Hold:
    """Keeps a model from being unloaded, until it is released."""

    def __init__(self, model: Model, adapter: str | None) -> None:
        self.loading: Future[Model] = Future()
        self.loading.set_result(model)
        self._adapter = adapter

    def served(self) -> ServedModel:
        return ServedModel(self.loading.result(), self._adapter)

    def release(self) -> None:
        """It may be called more than once."""


class Pool:
    def __init__(self, models: Models, settings: ServerSettings) -> None:
        named = name_models(models, settings)
        self._models = [Model(Offer(name), llm, settings) for name, llm in named.items()]
        if len(on_cpu := [llm for llm in named.values() if llm.options.target == "cpu"]) > 1:
            turns = Turns()
            for llm in on_cpu:
                llm.take_turns(turns)

    def loaded(self) -> list[Model]:
        return self._models

    def may_offer(self, task: str) -> bool:
        return any(task in tasks_of(model.llm.info, None) for model in self._models)

    def served_models(self) -> list[ServedModel]:
        return [ServedModel(m, adapter) for m in self._models for adapter in (None, *m.adapters)]

    def hold(self, name: str | None, task: str | None, keep_alive: float | None = None) -> Hold:
        """Without a name: the first model that is made for `task`, or else one that can do it."""
        able = [model for model in self._models if task in tasks_of(model.llm.info, None)]
        best = [model for model in able if task == tasks_of(model.llm.info, None)[0]]
        default = (best or able or self._models)[0]
        if name is None:
            return Hold(default, None)
        for model in self._models:
            if name == model.name or name in model.adapters:
                return Hold(model, None if name == model.name else name)
        message = f"There is no model {name!r}. Ask for {default.name!r}, or see /v1/models."
        raise ApiError(404, message, param="model", code="model_not_found")
