"""As much of Google Cloud Storage's JSON API as a workdir needs, in memory and on loopback."""

import base64
import contextlib
import hashlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse

_NOT_FOUND = 404, {"error": {"code": 404, "message": "Not Found"}}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def log_message(self, *_):
        pass

    def handle_any(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        with self.server.lock:
            status, content, *headers = self.answer(url.path, query, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(*headers)}.items():
            self.send_header(name, str(value))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def answer(self, path, query, body):
        objects = self.server.objects
        if path.startswith("/batch"):
            return self.delete_batch(body)
        match = re.search(r"/b/[^/]+(/o)?/?(.*)", path)
        if not match or (not match[1] and match[2]):
            return _NOT_FOUND
        name = urllib.parse.unquote(match[2]) or query.get("name")
        if not match[1]:
            return 200, {"kind": "storage#bucket", "name": "bucket"}
        generation = str(objects[name][1]) if name in objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, b""
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b""
        if path.startswith("/upload"):
            return self.upload(name, query, body)
        if not name:
            return 200, self.listing(query)
        if name not in objects:
            return _NOT_FOUND
        if self.command == "DELETE":
            del objects[name]
            return 204, b""
        return self.download(name) if query.get("alt") == "media" else (200, self.describe(name))

    def upload(self, name, query, body):
        uploads, kind = self.server.uploads, query.get("uploadType")
        if "upload_id" in query:
            name, received = uploads[query["upload_id"]]
            received += body
            if self.headers.get("Content-Range", "").endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(received) - 1}"}
            body = bytes(received)
        elif kind == "resumable":
            uploads[number := str(len(uploads))] = name or json.loads(body)["name"], bytearray()
            address = f"http://{self.headers['Host']}/upload/storage/v1/b/bucket/o"
            return 200, b"", {"Location": f"{address}?upload_id={number}"}
        elif kind == "multipart":
            _, described, content = body.split(b"--==0==")[:3]
            name = json.loads(described.partition(b"\n\n")[2])["name"]
            body = content.partition(b"\n\n")[2][:-1]
        self.server.objects[name] = body, next(self.server.generations)
        return 200, self.describe(name)

    def download(self, name):
        content, generation = self.server.objects[name]
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        first = int(span[1]) if span[1] else max(len(content) - int(span[2]), 0)
        part = content[first : int(span[2]) + 1 if span[1] and span[2] else None]
        headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        return 206, part, headers

    def delete_batch(self, body):
        parts = []
        for number, name in enumerate(re.findall(r"DELETE \S+/o/([^\s?]+)", body.decode())):
            self.server.objects.pop(urllib.parse.unquote(name), None)
            parts.append(
                f"--b\nContent-ID: <response-x+{number + 1}>\n\nHTTP/1.1 204 No Content\n\n"
            )
        return (
            200,
            f"{''.join(parts)}--b--".encode(),
            {"Content-Type": "multipart/mixed; boundary=b"},
        )

    def listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(each for each in self.server.objects if each.startswith(prefix)):
            first, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and query.get("delimiter"):
                folders.add(f"{prefix}{first}/")
            else:
                items.append(self.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def describe(self, name):
        content, generation = self.server.objects[name]
        return {
            **{"kind": "storage#object", "bucket": "bucket", "name": name, "metageneration": "1"},
            **{"size": str(len(content)), "generation": str(generation)},
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            **dict.fromkeys(("timeCreated", "updated"), "2020-01-01T00:00:00.000Z"),
        }


@contextlib.contextmanager
def serve():
    """Gives the bucket's objects, and the environment that keeps every client on loopback."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.uploads = {}, {}
        server.lock, server.generations = threading.Lock(), itertools.count(1)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        addresses = ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL")
        proxies = ("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        yield (
            server.objects,
            {
                **dict.fromkeys((*addresses, *proxies), f"http://{host}"),
                **dict.fromkeys(
                    ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host
                ),
                **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
                "NO_GCE_CHECK": "true",
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
                "FSSPEC_GS_TOKEN": "anon",
                "FSSPEC_GCS_TOKEN": "anon",
            },
        )
        server.shutdown()
