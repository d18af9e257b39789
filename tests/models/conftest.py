from tests.support.qaic import qaic_sdk

__all__ = ["qaic_sdk"]
