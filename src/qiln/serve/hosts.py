"""Which names a server answers to.

A web page can point its own name at 127.0.0.1 (DNS rebinding), and so pass the browser's rules on
origins. Its requests still carry that name as their Host.
"""

import re
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address

_PORT = re.compile(r":\d*$")
_PRIVATE_SUFFIXES = (".localhost", ".internal")  # no public DNS has these; Docker uses the second


def is_loopback(host: str) -> bool:
    address = _address(host)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback if address else host.lower() == "localhost"


def names_for(host: str, stated: Sequence[str]) -> Sequence[str]:
    """The allowed hosts of a server that listens on `host`. An open one's names are not known."""
    if _address(host):
        return stated or (() if is_loopback(host) else ("*",))
    try:
        is_local = is_loopback(str(socket.getaddrinfo(host, None)[0][4][0]))
    except (OSError, UnicodeError):
        return stated  # binding will say what is wrong with it
    return [host, *stated] if stated or is_local else ("*",)


def answers_to(header: str, stated: Sequence[str]) -> bool:
    name = _PORT.sub("", header).strip("[]").lower().removesuffix(".")
    machine = socket.gethostname().lower()
    own = ("", "localhost", machine, f"{machine.partition('.')[0]}.local")
    if name in own or name.endswith(_PRIVATE_SUFFIXES) or _address(name):
        return True
    return any(each.lower().removesuffix(".") in ("*", name) for each in stated)


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None
