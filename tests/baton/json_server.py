"""A small HTTP server on loopback, standing in for one that is not Baton's."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def json_server(answer, before_content=lambda path, headers: None, ranges=False):
    """Yield its URL. `answer(path, body)` returns a status, JSON or bytes, and perhaps headers.

    With `ranges`, a request for a range gets only those bytes.
    """

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content, *headers = answer(self.path, json.loads(sent) if sent else None)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            if ranges and status == 200 and (wanted := self.headers.get("Range")):
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                status, content = 206, content[first : last + 1]
            self.send_response(status)
            for name, value in dict(*headers, **{"Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                before_content(self.path, self.headers)
                with contextlib.suppress(ConnectionError):  # the client may hang up once it has enough
                    self.wfile.write(content)

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
