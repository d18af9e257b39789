"""What the recognisers' translators share."""

from qiln.checkpoint.layout import FEATURE_EXTRACTOR, IMAGE_PROCESSOR
from qiln.models.config import Config
from qiln.models.spec import EmbeddingSpec, HeadSpec, ModelSpec


def extractor_of(config: Config) -> Config:
    """preprocessor_config.json does not say what it is for, so it is filed under pictures."""
    given = config.mapping(FEATURE_EXTRACTOR) or config.mapping(IMAGE_PROCESSOR)
    extractor = Config(given, file="preprocessor_config.json")
    extractor.require("sampling_rate", 16000)
    return extractor


def without_text(vocab_size: int, width: int, context: int, *, limited: bool = True) -> ModelSpec:
    """The sizes of a model that has no language model. `limited`: it can take no more rows."""
    embedding = EmbeddingSpec(width, positions=context if limited else None)
    return ModelSpec(vocab_size, width, context, embedding, (), None, HeadSpec(False))
