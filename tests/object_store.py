"""A real S3 server on loopback, and a proxy that adds delay and faults. Needs no TensorFlow.

with object_store.running() as proxy:
    os.environ.update(proxy.environment)
    proxy.delay = 0.02
    proxy.fail("throttle", times=3, method="GET")
"""

import contextlib
import dataclasses
import http.client
import http.server
import json
import os
import random
import re
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

HOST = "127.0.0.1"
BUCKET = "tfloop-test"
KEY, READ_ONLY_KEY, SECRET = "dummy-writer", "dummy-reader", "dummy-secret"
PUBLIC = "tfloop-public"  # A bucket that anybody may read.
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Slow down.</Message></Error>"


def free_ports(count):
    """Below the range from which the kernel serves outgoing connections."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(12_000, 30_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            ports.add(port)
    return list(ports)


@contextlib.contextmanager
def seaweed():
    """Runs SeaweedFS with the two buckets, and gives its S3 port once it has warmed up (15 s)."""
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names))))
    rights = {KEY: ["Admin", "Read", "Write", "List"], READ_ONLY_KEY: ["Read", "List"]}
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in rights.items()
    ]
    identities.append({"name": "anonymous", "actions": [f"Read:{PUBLIC}", f"List:{PUBLIC}"]})
    with tempfile.TemporaryDirectory(prefix="seaweed-") as folder:
        Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
        command = [
            *("weed", "server", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}"),
            *("-s3", f"-s3.ip.bind={HOST}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
            *(f"-s3.localSocket={folder}/s3.sock", f"-filer.localSocket={folder}/filer.sock"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=100"),
            *("-master.peers=none", "-volume.minFreeSpace=0"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        log = Path(folder, "log")
        with open(log, "wb") as output:
            settings = {"PATH": os.environ["PATH"]}
            server = subprocess.Popen(
                command, cwd=folder, env=settings, stdout=output, stderr=output
            )
        try:
            _make_buckets(ports["s3.port"], server, log)
            yield ports["s3.port"]
        finally:
            server.kill()
            server.wait()
            for name, port in ports.items():  # It has no flag that puts these elsewhere.
                Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(True)


def _make_buckets(port, server, log):
    import botocore.config
    import botocore.session

    client = botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://{HOST}:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
    )
    deadline = time.monotonic() + 120
    for bucket in (BUCKET, PUBLIC):
        while True:
            try:
                with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
                    client.create_bucket(Bucket=bucket)
                client.put_object(Bucket=bucket, Key="ready", Body=b"yes")
                break
            except Exception as error:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"No SeaweedFS:\n{log.read_text()[-3000:]}") from error
                time.sleep(0.1)


class Request(NamedTuple):
    method: str
    path: str  # With its query.
    range: str | None
    bytes: int  # Of both bodies.
    fault: str | None


@dataclasses.dataclass
class Fault:
    kind: str
    times: float
    method: str | None
    path: str
    share: float
    over: threading.Event = dataclasses.field(default_factory=threading.Event)
    met: threading.Event = dataclasses.field(default_factory=threading.Event)

    def end(self):
        self.times = 0
        self.over.set()


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on after `delay` seconds, or drops them while `down`. Lists them in `log`."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__((HOST, 0), _Handler)
        self.upstream, self.delay, self.down, self.log = upstream, 0.0, False, []
        self._faults, self._guard, self._draws = [], threading.Lock(), random.Random(0)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.server_port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": HOST,
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.heal()
        self.shutdown()
        self.server_close()

    def fail(self, kind, times=float("inf"), method=None, path="", share=1.0):
        """Spoils a `share` of the requests whose path matches the expression `path`.

        "throttle" answers 503 SlowDown. "cut" passes the request on, and closes the connection
        halfway through the answer. "drop" closes it at once. "stall" never answers. "hold" lets
        the request go on when the fault is ended.
        """
        assert kind in ("throttle", "cut", "drop", "stall", "hold")
        self._faults.append(Fault(kind, times, method, path, share))
        return self._faults[-1]

    def heal(self):
        self.down = False
        for fault in self._faults:
            fault.end()

    def fault_for(self, method, path):
        with self._guard:
            for fault in self._faults:
                fits = fault.times and fault.method in (None, method)
                if fits and re.search(fault.path, path) and self._draws.random() < fault.share:
                    fault.times -= 1
                    fault.met.set()
                    return fault
        return None

    def handle_error(self, request, client_address):
        """Clients that are killed or time out hang up."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.onward = http.client.HTTPConnection(HOST, self.server.upstream)

    def finish(self):
        self.onward.close()
        super().finish()

    def relay(self):
        proxy, length = self.server, int(self.headers.get("Content-Length", 0))
        sent = self.rfile.read(length)
        fault = proxy.fault_for(self.command, self.path)
        kind = "drop" if proxy.down or len(sent) < length else fault and fault.kind
        time.sleep(proxy.delay)
        if kind in ("stall", "hold"):
            fault.over.wait()
        status, headers, body = 503, [("Content-Length", len(_SLOW_DOWN))], b""
        if kind == "throttle" and self.command != "HEAD":
            body = _SLOW_DOWN
        elif kind in (None, "cut", "hold"):
            status, headers, body = self.ask(sent)
        size = len(sent) + len(body)
        proxy.log.append(Request(self.command, self.path, self.headers["Range"], size, kind))
        self.close_connection = kind in ("drop", "stall", "cut")
        if kind in ("drop", "stall") or (kind == "cut" and not body):
            return
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if kind == "cut" else body)

    def ask(self, sent):
        # The Host header is signed, so it goes on as it came.
        headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
        self.onward.request(self.command, self.path, sent or None, headers)
        answer = self.onward.getresponse()
        body = answer.read()
        own = ("transfer-encoding", "connection", "content-length")
        kept = [(k, v) for k, v in answer.getheaders() if k.lower() not in own]
        length = answer.getheader("Content-Length", 0) if self.command == "HEAD" else len(body)
        return answer.status, [*kept, ("Content-Length", length)], body

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *message):
        pass


@contextlib.contextmanager
def running():
    """The server, behind a proxy."""
    with seaweed() as port, Proxy(port) as proxy:
        yield proxy
