"""The sampling that a checkpoint's generation_config.json recommends."""

from typing import Any

from qiln.engine.sampling.settings import Sampling
from qiln.errors import RequestError
from qiln.progress import warn
from qiln.store.artifacts import Package

_DRAWING = ("temperature", "top_k", "top_p", "min_p")


def recommended_settings(package: Package) -> dict[str, Any]:
    if package.generation_config is None:
        warn(f"{package.folder} does not record the recommended sampling; export the model again")
    given = dict(package.generation_config or {})
    draws = given.pop("do_sample", None)
    if draws is False:
        given = {name: value for name, value in given.items() if name not in _DRAWING}
        given["temperature"] = 0.0
    elif draws:
        given.setdefault("temperature", 1.0)
    settings = {}
    for name, value in given.items():
        try:
            settings[name] = getattr(Sampling.parse({name: value}), name)
        except RequestError as error:
            warn(f"passing over a setting of generation_config.json: {error}")
    return settings
