"""Gemma 4's notation between the markers of FunctionGemma, which is a Gemma 3."""

from qiln.chat.syntaxes.gemma4 import Gemma


class FunctionGemma(Gemma):
    name = "functiongemma"
    opener, closer = "<start_function_call>", "<end_function_call>"
    quote = "<escape>"
    inner = (quote,)
    ends = ("<start_function_response>",)


SYNTAX = FunctionGemma()
