"""A pytest plug-in that loads the native module from the build folder in QILN_TEST_NATIVE."""

import os
import sys
from importlib import util
from pathlib import Path

import qiln

(path,) = Path(os.environ["QILN_TEST_NATIVE"]).glob("_native*.so")
spec = util.spec_from_file_location("qiln._native", path)
qiln._native = sys.modules[spec.name] = util.module_from_spec(spec)
spec.loader.exec_module(qiln._native)
