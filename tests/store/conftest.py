from tests.support.store_fixtures import checkpoint, home  # noqa: F401
