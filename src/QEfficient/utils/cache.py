"""The older home of `to_hashable`."""

from QEfficient.utils.hash_utils import to_hashable

__all__ = ["to_hashable"]
