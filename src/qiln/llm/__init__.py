"""The `LLM` class, and how its arguments become a running engine."""

from qiln.llm.model import LLM

__all__ = ["LLM"]
