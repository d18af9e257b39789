"""The cache's root, as it was on import, and the older home of `to_hashable`."""

from QEfficient._target import qeff_home
from QEfficient.utils.hash_utils import to_hashable
from qiln.store.cache import Cache

__all__ = ["QEFF_HOME", "to_hashable"]

with qeff_home():
    QEFF_HOME = Cache().root
