"""A prompt with the names of columns in braces."""

import re
from collections.abc import Sequence

from qiln.errors import OptionError

# A name has no double quote and begins with no single one, so an example of JSON is not a name.
_TOKEN = re.compile(r"""\{(?P<name> *[^{}"'\s][^{}"\n]*)\}|\{\{|.""", re.DOTALL)


class Template:
    """Unlike in `str.format`, all that is in the braces is the name: `{a.b}` reads no attribute."""

    def __init__(self, text: str, may_be_fixed: bool = False) -> None:
        self.names: list[str] = []
        self._between = [""]  # the text before, between and after the names
        at = open_braces = 0
        while token := _TOKEN.match(text, at):
            at = token.end()
            if token["name"]:
                self.names.append(token["name"])
                self._between.append("")
                continue
            self._between[-1] += token[0][0]
            if token[0] == "{":
                open_braces += 1
            elif token[0] == "}" and open_braces:  # so the }} that ends nested JSON stays two
                open_braces -= 1
            elif token[0] == "}" and text.startswith("}", at):
                at += 1
        if not self.names and not may_be_fixed:
            raise OptionError(
                "--prompt-template names no column, so every prompt would be the same; "
                "put a name in single braces, as in 'Classify: {body}'"
            )

    def fill(self, texts: Sequence[str]) -> str:
        """Takes a text for each of `names`."""
        return "".join(a + b for a, b in zip(self._between, [*texts, ""], strict=True))
