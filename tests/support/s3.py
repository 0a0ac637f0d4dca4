"""An S3 server on loopback that logs its requests, and fails or delays those that a test chooses.

Only forked ranks may use `s3fs`, whose event loop would not survive a later fork of pytest's process.
"""

import json
import logging
import multiprocessing
import re
import socket
import time
import warnings
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener


class Server:
    def __init__(self, folder, port):
        self._rules, self._log = folder / "rules.json", folder / "requests.jsonl"
        self.address = f"http://127.0.0.1:{port}"
        self.reset()

    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.address,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "2",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def make_bucket(self, name):
        build_opener(ProxyHandler({})).open(Request(f"{self.address}/{name}", method="PUT")).close()

    def reset(self, *rules):
        """Empty the log. A rule has a `pattern` for "METHOD /path?query", and a `status` or a `delay`.

        With `times`, it applies that often to each distinct request.
        """
        self._log.write_text("")
        self._rules.with_suffix(".new").write_text(json.dumps(rules))
        self._rules.with_suffix(".new").rename(self._rules)

    def requests(self, pattern=""):
        entries = map(json.loads, self._log.read_text().splitlines())
        return [entry for entry in entries if re.search(pattern, entry["line"])]

    def _serve(self, listener):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug import Request, Response
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        moto = DomainDispatcherApplication(lambda _: create_backend_app("s3"))

        def answer(environ, start_response):
            request, response = Request(environ, shallow=True), None
            entry = {"line": f"{request.method} {request.full_path}", "range": request.headers.get("Range")}
            start = time.monotonic()
            for rule in json.loads(self._rules.read_text()):
                earlier = [other for other in self.requests() if entry.items() <= other.items()]
                if re.search(rule["pattern"], entry["line"]) and len(earlier) < rule.get("times", 10**6):
                    time.sleep(rule.get("delay", 0))
                    if "status" in rule:
                        Request(environ).get_data()
                        code = "AccessDenied" if rule["status"] == 403 else "InternalError"
                        response = Response(f"<Error><Code>{code}</Code></Error>", rule["status"])
            response = response or Response.from_app(moto, environ, buffered=True)
            entry |= {"start": start, "end": time.monotonic(), "sent": len(response.get_data())}
            entry |= {"copies": "X-Amz-Copy-Source" in request.headers, "status": response.status_code}
            with self._log.open("a") as log:
                log.write(json.dumps(entry) + "\n")
            return response(environ, start_response)

        make_server("127.0.0.1", 0, answer, threaded=True, fd=listener.fileno()).serve_forever()


@contextmanager
def serving(folder):
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        server = Server(folder, listener.getsockname()[1])
        process = multiprocessing.get_context("fork").Process(target=server._serve, args=(listener,))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
            process.start()
    try:
        yield server
    finally:
        process.kill()
        process.join()
