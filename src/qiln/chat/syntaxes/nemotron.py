"""`<TOOLCALL>[{"name": ..., "arguments": {...}}]</TOOLCALL>`: Nemotron-H and Nemotron Nano 2."""

from qiln.chat.syntax import Syntax


class Nemotron(Syntax):
    name = "nemotron"
    opener, closer = "<TOOLCALL>", "</TOOLCALL>"


SYNTAX = Nemotron()
