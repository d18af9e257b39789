from tests.support.engine_fixtures import (  # noqa: F401
    make_llm,
    tokenizer,
    tokenizer_folder,
    untimed_speculation,
)
