"""Where QEfficient's scripts find the logger."""

from QEfficient._logging import logger as logger
