"""The `LLM` class, how its arguments become a running engine, and a module for each task."""

from qiln.llm.model import LLM

__all__ = ["LLM"]
