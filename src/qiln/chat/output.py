"""Collects the parts that a syntax reads from a reply. It trims white space, and checks calls."""

from collections.abc import Mapping

from qiln.chat.reply import Part, Reasoning, ToolCall
from qiln.chat.scanner import CutShort, Malformed, Scanner, Steps
from qiln.chat.tools import Tool
from qiln.chat.values import load_json


class Output:
    def __init__(self, scan: Scanner, tools: Mapping[str, Tool], trims: bool, single: bool) -> None:
        """With `trims`, white space before a call belongs to the call."""
        self.tools = tools
        self.parts: list[Part] = []
        self.thinking: Reasoning | None = None  # the reasoning that is open
        self.in_markup = False  # in markup that is neither reasoning nor answer
        self.cut = True  # the reply was ended by a limit, and not by the model
        self.calls = 0
        self._scan, self._trims, self._single = scan, trims, single
        self._newlines: int | None = None  # held back; None before the first reasoning
        self._spaces: list[str] = []  # held back
        self._has_content = False
        self._name: str | None = None
        self._arguments: list[str] = []
        self._braces = 0  # held back, so that a call which is dropped is never valid JSON
        self.withheld_from: int | None = None  # parts from here on may yet be taken back

    @property
    def done(self) -> bool:
        return self._single and self.calls > 0

    @property
    def answering(self) -> bool:
        return not (self.thinking or self.in_markup) and self._scan.recording is None

    def reasoning(self, text: str) -> None:
        if self._newlines is None:
            text = text.lstrip("\n")
        trimmed = text.rstrip("\n")
        if trimmed:
            self.parts.append(Part("reasoning", "\n" * (self._newlines or 0) + trimmed))
            self._newlines = 0
        if self._newlines is not None:
            self._newlines += len(text) - len(trimmed)

    def content(self, text: str) -> None:
        trimmed = text.rstrip() if self.tools else text
        if trimmed:
            spaces = "" if self.calls and not self._has_content else "".join(self._spaces)
            shown = trimmed if self._has_content or not self.calls else trimmed.lstrip()
            self.parts.append(Part("content", spaces + shown))
            self._spaces, self._has_content = [], True
        if len(trimmed) < len(text):
            self._spaces.append(text[len(trimmed) :])

    def begin_call(self, name: object) -> Tool:
        if not isinstance(name, str) or name not in self.tools or self.done:
            raise Malformed
        if self._has_content and not self._trims:
            self._release_spaces()
        self._name, self._arguments, self._braces = name, [], 0
        self.parts.append(Part("call", name))
        return self.tools[name]

    def arguments(self, text: str) -> None:
        self._arguments.append(text)
        if trimmed := text.rstrip("}"):
            self.parts.append(Part("arguments", "}" * self._braces + trimmed))
            self._braces = 0
        self._braces += len(text) - len(trimmed)

    def end_call(self) -> None:
        text = "".join(self._arguments)
        arguments = load_json(text)
        if self._name is None or not isinstance(arguments, dict):
            raise Malformed
        call = ToolCall(self._name, arguments)
        self.parts += [Part("arguments", "}" * self._braces), Part("called", text, call)]
        self._name, self._spaces = None, []
        if self.withheld_from is None:
            self.calls += 1
            self._scan.recording = []

    def attempt(self, reading: Steps[None], *, marked: bool = True) -> Steps[None]:
        """Reads calls. What proves to be none stays text, unless a limit cut it short."""
        self._scan.recording = []
        try:
            yield from reading
            if self.withheld_from is not None:
                self.calls += sum(
                    part.kind == "called" for part in self.parts[self.withheld_from :]
                )
        except Malformed as problem:
            begun = marked or self._name is not None
            if self.withheld_from is not None:
                del self.parts[self.withheld_from :]
            elif self._name is not None:
                self.parts.append(Part("dropped"))
            if begun and self.cut and isinstance(problem, CutShort):
                self._spaces = []
            elif not self.done:
                self.content("".join(self._scan.recording))
        self._scan.recording = self._name = self.withheld_from = None

    def finish(self) -> None:
        if not self.calls:
            self._release_spaces()

    def _release_spaces(self) -> None:
        if self._spaces:
            self.parts.append(Part("content", "".join(self._spaces)))
            self._spaces = []
