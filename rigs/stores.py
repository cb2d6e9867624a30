"""Small servers on loopback that stand in for the places where checkpoints are kept."""

import contextlib
import functools
import hashlib
import json
import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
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


class Store(Server):
    """One bucket, `bucket`, behind the reading half of S3's API and of Google Cloud Storage's.

    With a certificate and its key, it is a web server for https:// instead. `faults` maps a key to
    a function that takes a request for that object, and returns True if it has dealt with it.
    """

    def __init__(self, certificate=None, key=None):
        super().__init__()
        self.objects, self.faults = {}, {}
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key)
            self.socket = context.wrap_socket(self.socket, server_side=True)
            self.url = self.url.replace("http:", "https:")

    @property
    def environment(self):
        """Points the libraries here, and keeps them from asking a cloud for credentials."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
            # Otherwise gcsfs asks Google's own servers what kind of bucket it is.
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "no_proxy": "127.0.0.1",
        }

    def upload(self, folder, prefix):
        self.objects |= {f"{prefix}/{file.name}": file.read_bytes() for file in folder.iterdir()}

    def answer(self, request, path):
        google, key = re.fullmatch(r"(?:(.*/b/bucket/o)|/bucket)/?(.*)", path).groups()
        query = dict(parse_qsl(urlsplit(request.path).query))
        if key in self.faults and self.faults[key](request):
            return
        if not key:
            prefix = query.get("prefix", "")
            keys = [x for x in self.objects if re.fullmatch(f"{re.escape(prefix)}[^/]+", x)]
            request.send(200, (self._google_listing if google else self._s3_listing)(keys).encode())
        elif key not in self.objects:
            request.send(404, b"{}" if google else b"<Error><Code>NoSuchKey</Code></Error>")
        elif google and query.get("alt") != "media":
            request.send(200, json.dumps(self._google_object(key)).encode())
        else:
            request.send_file(self.objects[key], ETag=etag(self.objects[key]))

    def _s3_listing(self, keys):
        entry = "<Contents><Key>{}</Key><Size>{}</Size></Contents>"
        entries = "".join(entry.format(escape(key), len(self.objects[key])) for key in keys)
        return f"<ListBucketResult><KeyCount>{len(keys)}</KeyCount>{entries}</ListBucketResult>"

    def _google_listing(self, keys):
        return json.dumps({"kind": "storage#objects", "items": [*map(self._google_object, keys)]})

    def _google_object(self, key):
        content = self.objects[key]
        return {"bucket": "bucket", "name": key, "size": len(content), "generation": etag(content)}


@functools.lru_cache(maxsize=64)
def etag(content):
    return f'"{hashlib.sha1(content).hexdigest()}"'
