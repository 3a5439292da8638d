"""A model hub on a local port, with as much of the API as downloading needs."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


@contextlib.contextmanager
def local_hub(repositories, token=None):
    """Yields the address of a hub that has, for each id, a mapping from file names to their
    text or bytes. With a `token`, it has them only for those who send that."""

    def contents(path):
        match unquote(urlsplit(path).path).split("/")[1:]:
            case ["api", "models", owner, name, "tree", *_]:
                files = repositories[f"{owner}/{name}"]
                entries = [{"path": file, "size": len(text)} for file, text in files.items()]
                return json.dumps([entry | {"type": "file", "oid": COMMIT} for entry in entries])
            case ["api", "models", owner, name, *_]:
                return json.dumps({"id": f"{owner}/{name}", "sha": COMMIT})
            case [owner, name, "resolve", _, *file]:
                return repositories[f"{owner}/{name}"].get("/".join(file))

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_allowed = not token or self.headers["Authorization"] == f"Bearer {token}"
            text = contents(self.path) if is_allowed else None
            body = text if isinstance(text, bytes) else (text or "").encode()
            self.send_response(404 if text is None else 200)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return body

        def do_GET(self):
            with contextlib.suppress(ConnectionError):  # A client may want only the start.
                self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
