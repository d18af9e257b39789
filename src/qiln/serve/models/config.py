"""qiln.toml. A mistake in it is reported with its key."""

import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from qiln.checkpoint.files import read_text
from qiln.checkpoint.hub import Hub, is_local, known_repository
from qiln.engine.sampling.settings import Sampling
from qiln.errors import OptionError, QilnError
from qiln.llm.loading import EngineOptions
from qiln.options import OPTION_NAMES, Options
from qiln.pipeline.library import from_url
from qiln.serve.settings import ServerSettings
from qiln.units import parse_duration, parse_size
from qiln.wording import suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_SIZES = ("kv_memory", "prefix_cache_size", "max_memory")
_PATHS = ("adapter_dir", "prefix_cache_dir", "calibration", "cache_dir")
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "max_tokens", "stop", "reasoning_budget"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_ARGUMENTS: dict[str, Any] = {  # of `LLM`, beside its options
    **dict.fromkeys(("model", "chat_template", "speculate", "revision"), str),
    **dict.fromkeys(("cache_dir", "prefix_cache_dir"), str),
    **dict.fromkeys(("draft_tokens", "prefix_cache_size"), int),
    **dict.fromkeys(("adapters", "config_overrides"), dict[str, Any]),
    "prefix_cache": bool,
}
_OWN: dict[str, Any] = {"system": str, "keep_alive": float, "sampling": dict[str, Any]}
_ELSEWHERE = {  # what other programs call them
    **dict.fromkeys(("context", "num_ctx", "context_length", "max_model_len"), "ctx_len"),
    "template": "chat_template",
    "from": "model",
    "path": "model",
    "quantization": "weights",
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "keys": "api_keys",
    **{name: f"sampling.{name}" for name in _SAMPLING},
}


@dataclass(frozen=True)
class ModelConfig:
    arguments: dict[str, Any]  # for `LLM`
    sampling: dict[str, Any]
    system: str | None
    keep_alive: float | None


@dataclass(frozen=True)
class Config:
    path: Path = Path()
    server: dict[str, Any] = field(default_factory=dict)  # `ServerSettings`, host and port
    models: dict[str, ModelConfig] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def at(self, *key: str) -> Iterator[None]:
        try:
            yield
        except _Mistake:
            raise
        except (QilnError, ValueError, msgspec.ValidationError) as error:
            spelt = (each if re.fullmatch(r"[\w-]+", each) else json.dumps(each) for each in key)
            fault = str(error).replace("`", "").replace("Expected", "expected")
            raise _Mistake(f"{self.path}: {'.'.join(spelt)}: {fault}") from None


class _Mistake(OptionError):
    """It names its key already."""


def read_config(path: str | os.PathLike[str]) -> Config:
    config = Config(Path(path).expanduser())
    if not config.path.is_file():
        raise OptionError(f"there is no config file {path}")
    try:
        content = tomllib.loads(read_text(config.path))
    except tomllib.TOMLDecodeError as error:
        raise OptionError(f"{path} is not valid TOML: {error}") from None
    reader = _Reader(config)
    sections = dict.fromkeys(("server", "api_keys", "aliases", "models"), dict[str, Any])
    tables = reader.table((), content, sections)
    kinds = {**get_type_hints(ServerSettings), "host": str, "port": int, "adapter_dir": str}
    del kinds["api_keys"]
    config.server.update(reader.table(("server",), tables.get("server", {}), kinds, _check_setting))
    if keys := tables.get("api_keys"):
        with config.at("api_keys"):
            config.server["api_keys"] = ServerSettings(api_keys=keys).api_keys
    for alias, name in tables.get("aliases", {}).items():
        with config.at("aliases", alias):
            config.aliases[alias] = _typed(name, str)
    for name, table in tables.get("models", {}).items():
        config.models[name] = reader.model(name, table)
    return config


class _Reader:
    def __init__(self, config: Config) -> None:
        self._at, self._folder = config.at, config.path.absolute().parent

    def table(
        self,
        key: tuple[str, ...],
        table: Mapping[str, Any],
        kinds: Mapping[str, Any],
        check: Callable[[str, Any], object] = lambda name, value: None,
    ) -> dict[str, Any]:
        values = {}
        for written, value in table.items():
            with self._at(*key, written):
                if (name := written.replace("-", "_")) not in kinds:
                    raise OptionError(_unknown(name, value, kinds, key))
                if name in _SIZES and isinstance(value, str):
                    value = parse_size(value)
                value = parse_duration(value) if name == "keep_alive" else value
                value = _typed(value, kinds[name])
                values[name] = self._path(_typed(value, str)) if name in _PATHS else value
                check(name, values[name])
        return values

    def model(self, name: str, table: Any) -> ModelConfig:
        key, kinds = ("models", name), {**dict.fromkeys(OPTION_NAMES, Any), **_ARGUMENTS, **_OWN}
        with self._at(*key):
            given = self.table(key, _typed(table, dict[str, Any]), kinds, _check_option)
            check_arguments(given)
        sampling = self.table(
            (*key, "sampling"),
            given.pop("sampling", {}),
            dict.fromkeys(_SAMPLING, Any),
            lambda setting, value: Sampling.parse({setting: value}),
        )
        for adapter, source in given.get("adapters", {}).items():
            with self._at(*key, "adapters", adapter):
                given["adapters"][adapter] = self._source(_typed(source, str))
        for option in ("model", "speculate"):
            if given.get(option, "off") not in ("lookup", "off"):
                with self._at(*key, option):
                    source, revision = from_url(given[option])
                    given[option] = self._source(source)
                    if revision and option == "model":
                        given.setdefault("revision", revision)
        if "chat_template" in given:
            with self._at(*key, "chat_template"):
                given["chat_template"] = self._template(given["chat_template"])
        system, keep_alive = given.pop("system", None), given.pop("keep_alive", None)
        return ModelConfig(given, sampling, system, keep_alive)

    def _path(self, written: str) -> str:
        return os.path.normpath(self._folder / os.path.expanduser(written))

    def _source(self, written: str) -> str:
        """A path from the file's folder, or else the name of a model."""
        if is_local(path := self._path(written)):
            return path
        if written.startswith((".", "/", "~")):
            raise OptionError(f"there is no {path}")
        if written.partition(":")[0].count("/") == 1:
            known_repository(written, Hub())  # which refuses what cannot be a hub id
        return written

    def _template(self, written: str) -> str:
        from qiln.chat.template import compiled
        from qiln.tokenizer.settings import given_templates

        template = written if "{{" in written or "{%" in written else self._path(written)
        for text in given_templates(template).values():
            compiled(text)
        return template


def _typed(value: Any, kind: Any) -> Any:
    if isinstance(value, dict) and kind is str:
        raise OptionError("expected a text; a name that has a dot needs quotes round it")
    return msgspec.convert(value, kind)


def _unknown(name: str, value: Any, known: Collection[str], key: tuple[str, ...]) -> str:
    if (meant := _ELSEWHERE.get(name, "")).partition(".")[0] in known:
        return f"unknown key; did you mean {meant}?"
    if hint := suggestion(name, known, 0.7):
        return f"unknown key{hint}"
    if isinstance(value, dict) and len(key) == 2:
        return f'unknown key; a name that has a dot needs quotes, as in [models."{key[1]}.{name}"]'
    return f"unknown key; choose from {', '.join(sorted(known))}"


def _check_setting(name: str, value: Any) -> None:
    if name == "port" and not 0 <= value <= 65535:
        raise OptionError(f"it must be from 0 to 65535, not {value}")
    if name not in ("host", "port"):
        ServerSettings(**{name: value})


def check_arguments(given: Mapping[str, Any]) -> None:
    """As far as `LLM`'s can be checked without their model."""
    Options.parse(**{k: v for k, v in given.items() if k in OPTION_NAMES})
    EngineOptions(**{k: v for k, v in given.items() if k in EngineOptions.__dataclass_fields__})


def _check_option(name: str, value: Any) -> None:
    if name in OPTION_NAMES:
        Options.parse(**{name: value})
