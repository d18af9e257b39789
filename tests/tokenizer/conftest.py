from tests.support.engine_fixtures import (  # noqa: F401
    make_llm,
    tokenizer,
    tokenizer_folder,
    untimed_speculation,
)
from tests.support.store_fixtures import checkpoint, home  # noqa: F401
