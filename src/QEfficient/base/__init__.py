"""`QEFFCommonLoader`, and the one transform of ONNX files that scripts import."""

from QEfficient.base.common import QEFFCommonLoader

__all__ = ["QEFFCommonLoader"]
