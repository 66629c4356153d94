"""gcp-storage-emulator on loopback, and an environment that keeps every client to it."""

import contextlib
import random
import re
import threading
from collections import Counter
from functools import partial
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import buckets, objects
from gcp_storage_emulator.storage import Storage

BUCKET = "lab"


class Emulator(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        self.storage, self.lock = Storage(use_memory_fs=True), threading.RLock()
        buckets.create_bucket(BUCKET, self.storage)
        super().__init__(("127.0.0.1", 0), partial(Handler, self.storage))
        self.host = f"127.0.0.1:{self.server_port}"
        self.failure_rate, self.rng = 0.0, random.Random(0)
        self.calls, self.failures, self.unexpected_paths = Counter(), Counter(), []

    @property
    def environment(self):
        """Four clients reach gs://. None has credentials, or anywhere else to look for them."""
        return {
            # gcsfs, whose telemetry and zonal-bucket support would each ask Google
            "STORAGE_EMULATOR_HOST": f"http://{self.host}",
            "FSSPEC_GCS_TOKEN": "anon",
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_NO_TELEMETRY": "1",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
            # TensorStore, which takes this token before it looks for any other
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.host}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
            # ArrayRecord, which sends no token to an emulator
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{self.host}",
            # Orbax asks for a bucket's type, and gives up at a file of credentials that is missing
            "GOOGLE_APPLICATION_CREDENTIALS": "/dev/null/none.json",
            "NO_GCE_CHECK": "true",
            # Should one look for a metadata server all the same, it comes here and is recorded.
            **dict.fromkeys(
                ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), self.host
            ),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
        }

    def write_object(self, name, data):
        item = objects._make_object_resource(
            f"http://{self.host}", BUCKET, name, "text/plain", str(len(data))
        )
        self.storage.create_file(BUCKET, name, data, objects._checksums(data, item))

    def upload(self, directory):
        for file in directory.rglob("*"):
            if file.is_file():
                self.write_object(file.relative_to(directory).as_posix(), file.read_bytes())

    def list_objects(self, prefix):
        with self.lock:
            return [item["name"] for item in self.storage.get_file_list(BUCKET, prefix)[0]]

    def read(self, name):
        with self.lock:
            return self.storage.get_file(BUCKET, name)


class Handler(server.RequestHandler):
    """Fails some calls, and adds what the C++ clients need and the emulator lacks."""

    download = None  # the object that is being downloaded

    def handle_request(self):
        emulator, client = self.server, re.split("[/ ]", self.headers.get("User-Agent", ""))[0]
        with emulator.lock:
            emulator.calls[client] += 1
            if not re.match(rf"(/upload|/download)?/storage/v1/b/{BUCKET}\b|/batch/", self.path):
                emulator.unexpected_paths.append(self.path)
            if emulator.rng.random() < emulator.failure_rate:
                emulator.failures[client] += 1
                server._read_raw_data(self)
                self.send_response(503)
                self.send_header("Content-Length", "0")
                self.end_headers()
                return
            if "alt=media" in self.path:
                self.prepare_download()
            with contextlib.suppress(ConnectionError):  # a client has been killed
                server.Router(self).handle(self.command)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_request

    def prepare_download(self):
        name = unquote(urlparse(self.path).path.partition("/o/")[2])
        with contextlib.suppress(objects.NotFound):
            self.download = self.storage.get_file_obj(BUCKET, name)
            if last := re.fullmatch(r"bytes=-(\d+)", self.headers.get("Range", "")):
                start = max(int(self.download["size"]) - int(last[1]), 0)
                self.headers.replace_header("Range", f"bytes={start}-")

    def end_headers(self):
        if self.download:
            self.send_header("x-goog-generation", self.download["generation"])
            self.send_header("x-goog-stored-content-length", self.download["size"])
        super().end_headers()


@contextlib.contextmanager
def run_emulator():
    with Emulator() as emulator:
        threading.Thread(target=emulator.serve_forever, daemon=True).start()
        try:
            yield emulator
        finally:
            emulator.shutdown()
