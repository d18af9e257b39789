"""The logger of this interface. It writes to stderr."""

import logging

from qiln import progress

logger = logging.getLogger("QEfficient")
if not logger.handlers:
    logger.handlers = list(progress.logger.handlers)
    logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.WARNING)
