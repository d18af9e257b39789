"""A strict stand-in for the Cloud AI SDK, so that the qaic target is tested without a card.

It enforces the published rules of the compiler and of `qaicrt`, and really runs the lowered graph,
on ONNX Runtime in float32. It cannot show that a card takes the graph, nor its float16 rounding.
"""

import json
import platform
import shlex
import shutil
import socketserver
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RUNTIME_MODULES = ("qaicrt", "QAicApi_pb2")


class StandInSdk:
    """Laid out as the real one is. From 1.21.6 it has qaic-compile, and before that qaic-exec."""

    def __init__(self, root, version, socket):
        self.root = root
        name = "qaic-compile" if version >= "1.21.6" else "qaic-exec"
        self.compiler = root / "exec" / name
        words = [sys.executable, "-IS", HERE / "forward.py", socket, name]
        self.write_script(self.compiler, f'exec {shlex.join(map(str, words))} "$@"')
        self._write("versions/apps.xml", f"<v><base_version>{version}</base_version></v>")
        folders = (f"dev/lib/{platform.machine()}", "dev/python")
        for module, folder in zip(RUNTIME_MODULES, folders, strict=True):
            (root / folder).mkdir(parents=True)
            shutil.copy(HERE / f"{module}.py", root / folder)

    def _write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def write_script(self, name, body):
        self._write(name, f"#!/bin/sh\n{body}\n")
        (self.root / name).chmod(0o755)

    @property
    def compiles(self):
        """The arguments of every call of the compiler so far."""
        log = self.root / "calls.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    @property
    def runtime(self):
        """The `qaicrt` module. Its FAULTS, DEVICES and PROGRAMS are for tests."""
        from qiln.targets.qaic.sdk import import_runtime

        return import_runtime()[0]


@contextmanager
def using_sdk(root):
    """Points Qiln, and the processes that the test starts, at an SDK folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QILN_QAIC_SDK", str(root))
        patch.setattr(sys, "path", [entry for entry in sys.path if "qti-aic" not in entry])
        earlier = {name: sys.modules.pop(name) for name in RUNTIME_MODULES if name in sys.modules}
        try:
            yield
        finally:
            for name in RUNTIME_MODULES:
                sys.modules.pop(name, None)
            sys.modules.update(earlier)


@contextmanager
def compile_server(root):
    """Does the compiles that `forward.py` sends. Yields its socket's path."""
    from tests.support.qaic.compiler import compile_graph
    from tests.support.qaic.graph_rules import Refusal

    class Compile(socketserver.StreamRequestHandler):
        def handle(self):
            (folder, *arguments), complaint = json.loads(self.rfile.readline()), None
            try:
                with pytest.MonkeyPatch.context() as patch:
                    patch.chdir(folder)
                    compile_graph(root, *arguments)
            except Refusal as refusal:
                complaint = f"error: {refusal}"
            self.wfile.write(json.dumps(complaint).encode())

    with (
        tempfile.TemporaryDirectory() as short,  # a socket's path may have about 100 bytes
        socketserver.UnixStreamServer(f"{short}/socket", Compile) as server,
    ):
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_address
        finally:
            server.shutdown()


@contextmanager
def stand_in_sdk(folder, version="1.22"):
    root = Path(folder) / "qti-aic"
    with compile_server(root) as socket, using_sdk(root):
        yield StandInSdk(root, version, socket)


@pytest.fixture
def qaic_sdk(tmp_path_factory):
    with stand_in_sdk(tmp_path_factory.mktemp("sdk")) as sdk:
        yield sdk
