"""Stand-ins on loopback for the Hub, S3, a webhook and a plain file server, which fail when they are told to."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

HANG_UP, CUT_SHORT, STALL = "hang up", "cut short", "stall"


class Stub(ThreadingHTTPServer):
    """`trouble` gives, for a request's method and path, a status, one of the three above, or None."""

    def __init__(self, files=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.trouble, self.ending = files or {}, lambda method, path: None, threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.ending.set()
        self.shutdown()
        self.server_close()

    def answer(self, path):
        name = path.rpartition("/")[2]
        return (200, {}, self.files[name]) if name in self.files else (404, {}, b"")


class Hub(Stub):
    """It has one repository, team/model."""

    def answer(self, path):
        if "/team/model" not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        status, _, body = super().answer(path)
        about = {"ETag": hashlib.sha256(body).hexdigest()} if status == 200 else {"X-Error-Code": "EntryNotFound"}
        return status, about | {"X-Repo-Commit": "a" * 40}, body


class S3(Stub):
    """Its files lie under s3://bucket/set."""

    def answer(self, path):
        if path.rstrip("/") != "/bucket":
            return super().answer(path)
        rows = (f"<Contents><Key>set/{x}</Key><Size>{len(body)}</Size></Contents>" for x, body in self.files.items())
        return 200, {}, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode()


class Webhook(Stub):
    def __init__(self):
        super().__init__()
        self.texts = []

    def take(self):
        """What was posted since the last call."""
        texts, self.texts = self.texts, []
        return texts


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        trouble = self.server.trouble(self.command, path)
        if trouble == STALL:
            self.server.ending.wait(10)
        if trouble in (HANG_UP, STALL):
            return
        status, headers, body = (trouble, {}, b"") if isinstance(trouble, int) else self.server.answer(path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if trouble == CUT_SHORT else body)

    do_HEAD = do_GET

    def do_POST(self):
        self.server.texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
        self.send_response(self.server.trouble(self.command, self.path) or 200)
        self.end_headers()

    def log_message(self, *_):
        pass
