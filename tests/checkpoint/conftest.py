from tests.support.hub_fixtures import server  # noqa: F401
from tests.support.store_fixtures import checkpoint, home  # noqa: F401
