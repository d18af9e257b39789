"""`<|tool_call|>[{"name": ..., "arguments": {...}}]`: Granite 3."""

from qiln.chat.syntax import Syntax


class Granite(Syntax):
    name = "granite"
    opener = "<|tool_call|>"
    ignored = ("<response>", "</response>")  # round the answer, after reasoning


SYNTAX = Granite()
