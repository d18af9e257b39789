"""What lies beside a vocabulary: special tokens, added tokens and chat templates."""

import os
from collections.abc import Mapping
from pathlib import Path
from reprlib import repr as brief
from typing import Any

import tokenizers

from qiln.checkpoint.files import read_json, read_text
from qiln.checkpoint.layout import NAMED_TEMPLATES
from qiln.errors import OptionError
from qiln.wording import first_line

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_settings(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in config:  # the older layout
        config.update(read_json(folder / "special_tokens_map.json", optional=True))
    return config


def special_tokens_in(config: Mapping[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    named = {**config, **extra} if isinstance(extra, dict) else config
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {k: v for k, v in texts.items() if k.endswith("_token") and v and isinstance(v, str)}


def add_declared_tokens(
    backend: tokenizers.Tokenizer, folder: Path, config: Mapping[str, Any]
) -> None:
    """Adds the tokens that only the config files know of."""
    declared = {int(k): v for k, v in config.get("added_tokens_decoder", {}).items()}
    listed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    special = [*special_tokens_in(config).values()]
    if isinstance(listed, list):
        special += [token if isinstance(token, str) else token["content"] for token in listed]
    if not declared:
        for text, token_id in read_json(folder / "added_tokens.json", optional=True).items():
            declared[token_id] = {"content": text, "special": text in special}
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token_id, entry in sorted(declared.items()):
        text = entry["content"]
        if text not in present:
            flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
            backend.add_tokens([tokenizers.AddedToken(text, **flags)])
            present.add(text)
            if backend.token_to_id(text) != token_id:
                raise ValueError(f"its files disagree on the id of {text!r}")
    if absent := [text for text in dict.fromkeys(special) if text not in present]:
        backend.add_special_tokens(absent)


def read_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob(f"{NAMED_TEMPLATES}/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    older = read_json(folder / "chat_template.json", optional=True)
    return named_templates(config.get("chat_template") or older.get("chat_template"))


def given_templates(template: object) -> dict[str, str]:
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return {"default": template}
    if not isinstance(template, str | os.PathLike) or not os.path.isfile(
        os.path.expanduser(template)
    ):
        raise OptionError(
            f"chat_template is a Jinja text or file, and {brief(template)} is neither"
        )
    path = Path(template).expanduser()
    if path.suffix != ".json":
        return {"default": read_text(path)}
    try:
        return named_templates(read_json(path)["chat_template"])
    except (KeyError, TypeError, ValueError) as error:
        raise OptionError(f"{path} has no chat_template ({first_line(error)})") from error


def named_templates(value: Any) -> dict[str, str]:
    if isinstance(value, list):
        value = {entry["name"]: entry["template"] for entry in value}
    templates = {"default": value} if value and isinstance(value, str) else dict(value or {})
    if not all(isinstance(text, str) for text in (*templates, *templates.values())):
        raise TypeError("chat_template is not text")
    return templates
