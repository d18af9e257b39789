"""From a checkpoint to ONNX."""

from QEfficient.exporter import export_hf_to_cloud_ai_100

__all__ = ["export_hf_to_cloud_ai_100"]
