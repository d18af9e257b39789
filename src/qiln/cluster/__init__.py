"""Qiln on a Ray cluster. Ray places, feeds and restarts the engines; it is the `ray` extra."""

from importlib.util import find_spec

from qiln.errors import UnsupportedError
from qiln.wording import install_command

if find_spec("ray") is None:
    raise UnsupportedError(f"Ray is not installed: {install_command('ray')}")
