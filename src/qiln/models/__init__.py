"""Architectures as data: a family turns `config.json` into a ModelSpec and its weight names."""

from qiln.models.families import ENCODERS, FAMILIES
from qiln.models.spec import ModelSpec
from qiln.models.translation import Translation, translate
from qiln.models.wrappers import WRAPPERS

__all__ = ["ENCODERS", "FAMILIES", "WRAPPERS", "ModelSpec", "Translation", "translate"]
