"""Rewrites a conversation for a template that would refuse it, or drop part of it in silence."""

from collections.abc import Iterator
from itertools import count, groupby

from qiln.chat.reply import JsonObject, ToolCall
from qiln.chat.syntax import Syntax
from qiln.chat.values import to_json

Turns = list[JsonObject]

_SILENCE = "..."  # strict templates refuse an empty message


def tools_as_text(turns: Turns, tools: Turns, syntax: Syntax) -> Turns:
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    example = syntax.write([ToolCall("the name", {"parameter": "value"})])
    how = "its name and arguments " + ("as JSON" if '"name"' in example else "like this")
    text = f"You can call these functions:\n{listed}\n\nTo call one, write {how}:\n{example}"
    if turns[0]["role"] == "system":
        return [{**turns[0], "content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def calls_as_text(turns: Turns, syntax: Syntax) -> Turns:
    def written(turn: JsonObject) -> JsonObject:
        calls = [ToolCall(**call["function"]) for call in turn["tool_calls"]]
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return {**rest, "content": "\n".join(filter(None, [turn["content"], syntax.write(calls)]))}

    return [written(turn) if "tool_calls" in turn else turn for turn in turns]


def text_before_calls(turns: Turns) -> Turns:
    written = []
    for turn in turns:
        if _calls(turn) and turn["content"]:
            written.append({"role": turn["role"], "content": turn["content"]})
            turn = {**turn, "content": ""}
        written.append(turn)
    return written


def results_as_text(turns: Turns) -> Turns:
    """Consecutive tool results become one user message."""
    written = []
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            texts = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            written.append({"role": "user", "content": "\n".join(texts)})
        else:
            written.extend(run)
    return written


def one_call_a_turn(turns: Turns) -> Turns:
    """Each call is followed by its own result."""
    written: Turns = []
    waiting: Turns = []
    for is_result, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:
            written += _interleaved(waiting, list(run))
            waiting = []
            continue
        for turn in run:
            first, *others = turn.get("tool_calls") or [None]
            written += waiting
            waiting = [{**turn, "tool_calls": [first]} if first else turn]
            waiting += [{"role": "assistant", "content": "", "tool_calls": [c]} for c in others]
    return written + waiting


def _interleaved(asking: Turns, results: Turns) -> Iterator[JsonObject]:
    order = {turn["tool_calls"][0].get("id"): n for n, turn in enumerate(asking) if _calls(turn)}
    results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(asking)))
    for place, turn in enumerate(asking):
        yield turn
        yield from results[place : place + 1]
    yield from results[len(asking) :]


def _calls(turn: JsonObject) -> Turns:
    calls: Turns = turn.get("tool_calls", [])
    return calls


def described(tools: Turns) -> Turns:
    """Some templates fail on a tool, or a parameter, that has no description."""

    def whole(function: JsonObject) -> JsonObject:
        parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
        if isinstance(listed := parameters["properties"], dict):
            parameters["properties"] = {
                name: {**schema, "description": schema.get("description", "")}
                if isinstance(schema, dict)
                else schema
                for name, schema in listed.items()
            }
        return {"name": function["name"], "description": "", **function, "parameters": parameters}

    return [{**tool, "function": whole(tool["function"])} for tool in tools]


def plain_ids(turns: Turns) -> Turns:
    """Mistral's templates take only ids of nine letters and digits."""
    ids: dict[str, str] = {}

    def plain(given: object) -> str:
        return ids.setdefault(str(given), f"{len(ids):09d}")

    def changed(turn: JsonObject) -> JsonObject:
        if turn["role"] == "tool":
            return {**turn, "tool_call_id": plain(turn.get("tool_call_id"))}
        calls = [{**call, "id": plain(call.get("id"))} for call in _calls(turn)]
        return {**turn, "tool_calls": calls} if calls else turn

    return list(map(changed, turns))


def names_in_ids(turns: Turns) -> Turns:
    """Kimi's templates write a call's id, from which its model knows the function."""
    ids: dict[str, str] = {}
    numbers = count()

    def named(call: JsonObject) -> JsonObject:
        own = ids[str(call.get("id"))] = f"functions.{call['function']['name']}:{next(numbers)}"
        return {**call, "id": own}

    def changed(turn: JsonObject) -> JsonObject:
        if turn["role"] == "tool":
            given = str(turn.get("tool_call_id"))
            return {**turn, "tool_call_id": ids.get(given, given)}
        return {**turn, "tool_calls": list(map(named, _calls(turn)))} if _calls(turn) else turn

    return list(map(changed, turns))


def arguments_as_text(turns: Turns) -> Turns:
    """DeepSeek's templates take them as OpenAI has them."""

    def spelt(call: JsonObject) -> JsonObject:
        function = call["function"]
        return {**call, "function": {**function, "arguments": to_json(function["arguments"])}}

    return [{**t, "tool_calls": list(map(spelt, _calls(t)))} if _calls(t) else t for t in turns]


def opening_length(turns: Turns) -> int:
    """How many system messages the conversation begins with."""
    return next((n for n, turn in enumerate(turns) if turn["role"] != "system"), len(turns))


def one_opening(turns: Turns) -> Turns:
    opening = opening_length(turns)
    return [*_joined(turns[:opening]), *turns[opening:]]


def later_system_as_user(turns: Turns) -> Turns:
    opening = opening_length(turns)
    return _joined([*turns[:opening], *_as_user(turns[opening:])])


def system_as_user(turns: Turns) -> Turns:
    return _joined(_as_user(turns))


def strict_turns(turns: Turns) -> Turns:
    """The user speaks first, and then each side only once the other has."""
    written: Turns = []
    for turn in turns:
        before = written[-1] if written else {"role": "system"}
        if turn["role"] == "user" and (before["role"] == "tool" or _calls(before)):
            written.append({"role": "assistant", "content": _SILENCE})
        elif turn["role"] == "assistant" and before["role"] in ("system", "assistant"):
            written.append({"role": "user", "content": _SILENCE})
        is_empty = turn["role"] == "assistant" and not (turn["content"] or _calls(turn))
        written.append({**turn, "content": _SILENCE} if is_empty else turn)
    return written


def _as_user(turns: Turns) -> Turns:
    return [{**turn, "role": "user"} if turn["role"] == "system" else turn for turn in turns]


def _joined(turns: Turns) -> Turns:
    """Plain messages of one role in a row become one, so that roles alternate."""
    joined = []
    for role, group in groupby(turns, lambda turn: None if _calls(turn) else turn["role"]):
        run = list(group)
        if role in (None, "tool"):
            joined += run
        else:
            joined.append({**run[0], "content": "\n\n".join(turn["content"] for turn in run)})
    return joined
