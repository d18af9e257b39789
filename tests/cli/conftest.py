from tests.support.engine_fixtures import untimed_speculation  # noqa: F401
