"""On whose behalf requests are made. Tenants share no cached prefix, and get equal shares.

It is a context variable, so that a front end sets it once, and no task or route can forget it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Tenant(NamedTuple):
    name: str = ""
    cache_salt: str = ""  # a digest, which is part of every key in the prefix cache

    def salted(self, salt: str) -> "Tenant":
        """The same tenant, with a part of the cache that only those who know `salt` reach."""
        from hashlib import sha256

        digest = sha256(repr((self.cache_salt, salt)).encode()).hexdigest()
        return Tenant(self.name, digest)


_ANYONE = Tenant()
_CURRENT = ContextVar("tenant", default=_ANYONE)


def current_tenant() -> Tenant:
    return _CURRENT.get()


@contextmanager
def acting_for(tenant: Tenant) -> Iterator[None]:
    token = _CURRENT.set(tenant)
    try:
        yield
    finally:
        _CURRENT.reset(token)
