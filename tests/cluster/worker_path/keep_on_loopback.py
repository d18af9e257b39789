"""Loaded first in each Ray worker: a Serve replica would listen for gRPC on every interface."""

from ray._common import tls_utils

_add_port = tls_utils.add_port_to_grpc_server


def _add_loopback_port(server, address):
    return _add_port(server, address.replace("[::]", "127.0.0.1"))


tls_utils.add_port_to_grpc_server = _add_loopback_port
