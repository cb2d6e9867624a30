"""Small servers on loopback that stand in for the places where checkpoints are kept."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        with contextlib.suppress(ConnectionError):
            self.server.answer(self, unquote(urlsplit(self.path).path))

    do_HEAD = do_GET

    def send(self, status, body=b"", **headers):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_served.append(len(body))
            self.wfile.write(body)

    def send_file(self, content, **headers):
        """Sends the range of the file that the request asks for, or else all of it."""
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.send(206, memoryview(content)[int(span[1]) : int(span[2]) + 1], **headers)
        else:
            self.send(200, content, **headers)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """It serves inside a `with` block. `bytes_served` has the size of each body that it sent."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bytes_served = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Hub(Server):
    """Hugging Face's hub, with one repository under any name.

    It calls `on_download` each time that it has been asked for a whole safetensors file.
    """

    def __init__(self):
        super().__init__()
        self.commits, self.refs = {}, {}
        self.on_download = lambda: None

    def push(self, files, ref="main"):
        commit = f"{len(self.commits) + 1:x}".rjust(40, "c")
        self.commits[commit], self.refs[ref] = files, commit
        return commit

    def answer(self, request, path):
        listing = re.fullmatch(r"/api/models/[^/]+/[^/]+(?:/revision/(.+))?", path)
        file = re.fullmatch(r"/[^/]+/[^/]+/resolve/([^/]+)/(.+)", path)
        revision = ((listing or file)[1] or "main") if listing or file else None
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            request.send(404, X_Error_Code="RevisionNotFound")
        elif listing:
            siblings = [{"rfilename": name} for name in self.commits[commit]]
            request.send(
                200, json.dumps({"id": "o/m", "sha": commit, "siblings": siblings}).encode()
            )
        elif (content := self.commits[commit].get(file[2])) is None:
            request.send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        else:
            whole = request.command == "GET" and "Range" not in request.headers
            if whole and file[2].endswith(".safetensors"):
                self.on_download()
            request.send_file(content, ETag=etag(content), X_Repo_Commit=commit)


def etag(content):
    return f'"{hashlib.sha1(content).hexdigest()}"'
