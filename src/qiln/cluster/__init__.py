"""Qiln on a Ray cluster. Ray places, feeds and restarts the engines; it is the `ray` extra."""

from importlib.util import find_spec

from qiln.errors import UnsupportedError

if find_spec("ray") is None:
    raise UnsupportedError("Ray is not installed: pip install 'qiln[ray]'")
