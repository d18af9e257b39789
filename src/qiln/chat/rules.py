"""Builds a grammar in llguidance's dialect of Lark. Each method returns an expression of it."""

import json
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from qiln.chat.reply import JsonObject
from qiln.chat.schemas import Unenforceable, branches, check_keywords, pass_over, without
from qiln.chat.tools import Tool
from qiln.chat.values import to_json

# Given free white space, small models pad a reply until they run out of tokens.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_ANY = "(?s:.*)"
_TERMINALS = (
    f"TEXT: /{_ANY}/",
    r"GAP: /[ \n]/",
    "COMMA: /, ?/",
    "COLON: /: ?/",
    r"KEY: /[A-Za-z_][A-Za-z0-9_]*/",
)
_DAY = "(0[1-9]|1[0-9]|2[0-8])"
_DATE = f"[0-9]{{4}}-(02-{_DAY}|(0[13-9]|1[0-2])-({_DAY}|29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|2000)-02-29"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
}


class Rules:
    def __init__(self, markers: Mapping[str, int], stop_ids: Collection[int]) -> None:
        """`markers` are special tokens, which a grammar names by id, as they spell no text."""
        self._markers, self._stop_ids = markers, stop_ids
        longest_first = sorted(markers, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines = list(_TERMINALS)
        self._names: dict[Hashable, str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def once(self, key: Hashable, body: Callable[[], str], head: str = "r{}") -> str:
        """A rule, which `body` may refer to by the same key."""
        if key not in self._names:
            head = head.format(len(self._names))
            self._names[key] = head.partition("[")[0]
            self._lines.append(f"{head}: {body()}")
        return self._names[key]

    def define(self, body: str, head: str = "r{}") -> str:
        return self.once((head, body), lambda: body, head)

    def either(self, options: Iterable[str]) -> str:
        if not (body := " | ".join(dict.fromkeys(options))):
            raise Unenforceable("no value fits the schema")
        return self.define(body)

    def listed(self, item: str, many: bool, separator: str = "COMMA") -> str:
        return f"{item} ({separator} {item})*" if many else item

    def literal(self, text: str) -> str:
        """A marker that is a stop token is left out: any complete reply may end with one."""
        return " ".join(
            f"<[{self._markers[piece]}]>" if piece in self._markers else to_json(piece)
            for piece in self._splitter.split(text)
            if piece and self._markers.get(piece) not in self._stop_ids
        )

    def regex(self, pattern: str) -> str:
        escaped = re.sub(r"\\.|[/\n]", lambda m: {"/": r"\/", "\n": r"\n"}.get(m[0], m[0]), pattern)
        return f"/{escaped}/"

    def through(self, marker: str) -> str:
        """Any text, up to and including the marker."""
        if marker in self._markers:
            return f"TEXT <[{self._markers[marker]}]>"
        if self._splitter.search(marker):
            return self._closed("TEXT", marker)
        return self.define(f"TEXT {to_json(marker)}", "r{}[lazy]")

    def text_without(self, markers: Iterable[str], *limits: str) -> str:
        spelt = " | ".join(to_json(marker) for marker in markers if marker not in self._markers)
        absent = [f"~(/{_ANY}/ ({spelt}) /{_ANY}/)"] if spelt else []
        return self.define(" & ".join([f"/{_ANY}/", *limits, *absent]), "T{}")

    def json(self, schema: Any, tool: Tool) -> str:
        """`schema` is the tool's parameters, or a part of them."""
        own = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if own is not tool.parameters and '"$ref"' in to_json(own):
            own, root = (without(each, (), "#/$defs/root") for each in (own, tool.parameters))
            own["$defs"] = {"root": root}
        options = {**JSON_LAYOUT, "lenient": not tool.strict, "coerce_one_of": not tool.strict}
        return self.define(f"%json {json.dumps({**own, 'x-guidance': options})}")

    def printed(self, schema: Any, tool: Tool) -> str:
        """JSON, or for a boolean what Python prints too, as templates show it so."""
        plain = self.json(schema, tool)
        return self.either([plain, '"True"', '"False"']) if schema == {"type": "boolean"} else plain

    def json_call(self, tool: Tool, key: str = "arguments") -> str:
        head, name, field = (to_json(t) for t in ('{"name"', to_json(tool.name), to_json(key)))
        return f'{head} COLON {name} COMMA {field} COLON {self.json(tool.parameters, tool)} "}}"'

    def may_be_text(self, schema: Any, tool: Tool) -> bool:
        return any(map(_is_text, branches(schema, replace(tool, strict=False))))

    def split_text(
        self, schema: Any, tool: Tool, closer: str, banned: tuple[str, ...]
    ) -> tuple[list[str], list[JsonObject]]:
        """Rules for the schema's strings, written bare and then closed; and its other branches."""
        texts, others = [], []
        for branch in branches(schema, tool):
            if not _is_text(branch):
                others.append(branch)
            elif "const" in branch:
                texts.append(self.literal(branch["const"] + closer))
            else:
                text = self.text_without(banned, *map(self.regex, _limits(branch, tool)))
                texts.append(self._closed(text, closer))
        return texts, others

    def _closed(self, text: str, closer: str) -> str:
        """A text would swallow the closer's letters, so they are one terminal, up to any marker."""
        letters = self._splitter.split(closer)[0]
        terminal = self.define(f"{text} {self.literal(letters)}", "T{}") if letters else text
        return f"{terminal} {self.literal(closer[len(letters) :])}".strip()

    def items(self, schema: JsonObject, tool: Tool, value: Callable[[Any], str]) -> str:
        check_keywords(schema, "array", tool)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return ""
        item = value(schema.get("items", {}))
        repeats = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        more = "" if most == 1 else f"(COMMA {item}){{{repeats}}}"
        return f"({item} {more}){'' if least else '?'}"

    def members(
        self,
        schema: JsonObject,
        tool: Tool,
        member: Callable[[str, Any], str],
        separator: str,
        sort: bool = False,
    ) -> str:
        """An object's properties in order, each as `member` writes it given its key and schema."""

        def one_object(branch: JsonObject) -> str:
            check_keywords(branch, "object", tool)
            others, required = branch.get("additionalProperties", {}), branch.get("required", ())
            listed = {**branch.get("properties", {})}
            listed.update({key: others for key in required if key not in listed})
            if not listed and others is not False:
                return f"({self.listed(self.define(member('KEY', others)), True, separator)})?"
            first = rest = '""'  # the members from here on: with none before them, and with some
            for key in reversed(sorted(listed, key=str.lower) if sort else listed):
                item = self.define(member(to_json(key), listed[key]))
                optional = key not in required
                first = self.define(f"{item} {rest}" + (f" | {first}" if optional else ""))
                rest = self.define(f"({separator} {item}){'?' if optional else ''} {rest}")
            return first

        objects = [branch for branch in branches(schema, tool) if branch.get("type") == "object"]
        return self.either(map(one_object, objects))


def _is_text(branch: JsonObject) -> bool:
    return isinstance(branch.get("const"), str) or branch.get("type") == "string"


def _limits(schema: JsonObject, tool: Tool) -> list[str]:
    """Regular expressions that the whole string must match."""
    limits = []
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        limits.append(f"(?s:.){{{int(schema.get('minLength', 0))},{most}}}")
    if schema.get("format") in _FORMATS:
        limits.append(_FORMATS[schema["format"]])
    elif "format" in schema:
        pass_over(f"format {schema['format']!r}", tool)
    if pattern := schema.get("pattern"):
        limits.append("|".join(map(_searched, _alternatives(pattern))))
    return limits


def _alternatives(pattern: str) -> list[str]:
    found, depth = [""], 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            found.append("")
        else:
            found[-1] += piece
    return found


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    to_end = pattern.endswith("$") and not pattern.endswith("\\$")
    core = pattern[pattern.startswith("^") : len(pattern) - to_end]
    return f"{'' if pattern.startswith('^') else _ANY}(?:{core}){'' if to_end else _ANY}"
