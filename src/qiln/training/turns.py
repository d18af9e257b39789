"""From examples to tokens: the prompt that serving makes, and a reply that alone carries loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qiln.chat.conversation import Chat, as_prompt, can_chat, prepare_turn
from qiln.engine.requests.intake import Intake, PromptTooLong
from qiln.errors import RequestError
from qiln.training.examples import Conversation, Example, LeftOut

NO_LOSS = -100  # transformers' mark


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int]


class TurnReader:
    def __init__(
        self, intake: Intake, system: str | None, raw: bool, options: Mapping[str, Any]
    ) -> None:
        """`options` are fields of `Chat`."""
        self._intake, self._tokenizer = intake, intake.tokenizer_for("training")
        self._system, self._raw, self._options = system, raw, options
        if not intake.stop_ids:
            raise RequestError("this model has no token that ends a reply; name its eos_token_id")

    def read_all(self, examples: Sequence[Example | Conversation]) -> list[list[Tokens]]:
        """The sequences of each example that can be used."""
        left_out, read = LeftOut(), []
        for example in examples:
            try:
                read.append(self.read(example))
            except PromptTooLong:
                left_out.add(example.row, f"over {self._intake.ctx_len} tokens; raise --ctx-len")
            except RequestError as error:
                left_out.add(example.row, str(error))
        left_out.report()
        return read

    def read(self, example: Example | Conversation) -> list[Tokens]:
        has_template = can_chat(self._tokenizer)
        if isinstance(example, Conversation):
            options = {**self._options, **example.options}
            return self._chat(as_prompt(example.messages, False, self._system, True, options))
        prompt = as_prompt(example.text, self._raw, self._system, has_template, self._options)
        if isinstance(prompt, Chat):
            reply = {"role": "assistant", "content": example.answer}
            return self._chat(replace(prompt, messages=[*prompt.messages, reply]))
        asked = list(self._intake.read_prompt(prompt).tokens)
        whole = self._tokenizer.encode(prompt + example.answer)
        if whole[-1] == self._tokenizer.eos_id:  # some tokenizers add it
            whole.pop()
        return [self._joined(asked, self._after(asked, whole, example.answer))]

    def _chat(self, chat: Chat) -> list[Tokens]:
        """One sequence, unless the template rewrites earlier turns, as when it drops reasoning."""
        sequences: list[Tokens] = []
        for place, message in enumerate(chat.messages):
            if message.get("role") != "assistant" or not place or message.get("weight") == 0:
                continue
            turn = self._turn(chat, place)
            if sequences and _begins_with(turn.input_ids, sequences[-1].input_ids):
                known = sequences.pop().labels
                turn = replace(turn, labels=known + turn.labels[len(known) :])
            sequences.append(turn)
        if not sequences:
            raise RequestError("it has no assistant's message to learn from")
        return sequences

    def _turn(self, chat: Chat, place: int) -> Tokens:
        messages = [{k: v for k, v in each.items() if k != "weight"} for each in chat.messages]
        before, message = replace(chat, messages=messages[:place]), messages[place]
        asked, turn = self._intake.read_prompt(before), prepare_turn(before, self._tokenizer)
        if turn.pictures:
            raise RequestError("it has pictures, and only text is trained on")
        variables = {**(chat.template_kwargs or {}), "add_generation_prompt": False}
        answered = replace(chat, messages=messages[: place + 1], template_kwargs=variables)
        text = prepare_turn(answered, self._tokenizer).prompt
        reply = message.get("content")
        if text.startswith(turn.prompt):
            reply = text[len(turn.prompt) :]
        elif isinstance(reply, str) and not message.get("tool_calls"):
            # The template opens a new reply in one way, and shows a finished one in another.
            if turn.opened:
                reply = f"{message.get('reasoning_content') or ''}{turn.opened.closer}{reply}"
        else:
            raise RequestError("the chat template does not show its reply after its own prompt")
        whole = self._tokenizer.encode(turn.prompt + reply, add_special=False)
        return self._joined(list(asked.tokens), self._after(list(asked.tokens), whole, reply))

    def _after(self, asked: list[int], whole: list[int], reply: str) -> list[int]:
        """The reply's tokens, up to the one that ends it. The prompt's must stay as they are."""
        if _begins_with(whole, asked):
            tokens = whole[len(asked) :]
        else:
            tokens = self._tokenizer.encode(reply, add_special=False)
        stops = [place for place, token in enumerate(tokens) if token in self._intake.stop_ids]
        return tokens[: stops[0] + 1] if stops else [*tokens, self._end]

    @property
    def _end(self) -> int:
        stops, eos = self._intake.stop_ids, self._tokenizer.eos_id
        return eos if eos is not None and eos in stops else stops[0]

    def _joined(self, asked: list[int], reply: list[int]) -> Tokens:
        return Tokens(self._intake.read_ids(asked + reply), [NO_LOSS] * len(asked) + reply)


def _begins_with(tokens: list[int], start: list[int]) -> bool:
    return tokens[: len(start)] == start
