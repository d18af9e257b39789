"""A stand-in for the Hugging Face hub on loopback, which serves folders and records requests."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.files import contents


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repository, revision) -> (commit, {file: bytes})
        self.tokens = {}  # gated repository -> the token that opens it
        self.refusals = []  # HTTP statuses with which the next listings are answered
        self.requests = []
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, revision="main", token=None):
        files = contents(folder)
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[name, revision] = self.commits[name, commit] = commit, files
        self.tokens[name] = token
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        words = unquote(urlsplit(self.path).path).strip("/").split("/")
        is_listing = words[0] == "api"
        words = words[2:] if is_listing else words
        name, revision = "/".join(words[:2]), words[3] if len(words) > 3 else "main"
        if is_listing and self.server.refusals:
            return self._send(self.server.refusals.pop(0))
        if name not in self.server.tokens:
            return self._send(404, X_Error_Code="RepoNotFound")
        if (name, revision) not in self.server.commits:
            return self._send(404, X_Error_Code="RevisionNotFound")
        commit, files = self.server.commits[name, revision]
        if is_listing:
            listing = {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return self._send(200, json.dumps(listing).encode())
        token = self.server.tokens[name]
        if token and self.headers.get("Authorization") != f"Bearer {token}":
            return self._send(401, X_Error_Code="GatedRepo")
        file = "/".join(words[4:])
        data = files[file]
        if self.command == "GET":
            self.server.downloads.append(file)
        return self._send(200, data, X_Repo_Commit=commit, ETag=hashlib.sha1(data).hexdigest())

    do_HEAD = do_GET

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
