"""`<|tool_call|>[{"name": ..., "arguments": {...}}]`: Granite 3."""

from qiln.chat.syntax import Syntax


class Granite(Syntax):
    name = "granite"
    signs = ("<|tool_call|>",)
    opener = "<|tool_call|>"
    ignored = ("<response>", "</response>")  # round the answer, after reasoning


SYNTAX = Granite()
