"""Running a compiled package."""

from QEfficient.generation import cloud_infer, text_generation_inference

__all__ = ["cloud_infer", "text_generation_inference"]
