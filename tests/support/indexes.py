"""A package index on loopback, as PEP 691 and PEP 658 describe it, which also sends ranges."""

import io
import json
import re
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

from packaging.utils import canonicalize_name

from podguard.providers.sim import filesystem
from podguard.providers.sim.scenario import ImageSpec

from . import write


class Index(ThreadingHTTPServer):
    """Serves the files of its own folder and of others. `X.whl.metadata` stands for a wheel."""

    def __init__(self, folder, *others):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.folders = Path(folder), [*map(Path, others), Path(folder)]
        self.folder.mkdir(parents=True)
        self.url = f"http://127.0.0.1:{self.server_port}/simple"
        self.requests, self.bytes_sent, self.sends_ranges = [], 0, True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Say nothing of a client that hangs up."""

    def files(self):
        return {path.name: path for folder in self.folders for path in folder.iterdir()}

    def add(self, name, version="1.0", *requires, files=None, tag="py3-none-any"):
        """Add a small wheel, whose module knows its version."""
        module = name.replace("-", "_")
        info, path = f"{module}-{version}.dist-info", self.folder / f"{module}-{version}-{tag}.whl"
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        contents = {
            **({f"{module}.py": f"__version__ = {version!r}"} if files is None else files),
            f"{info}/METADATA": "\n".join(
                [*fields, *(f"Requires-Dist: {r}" for r in requires), ""]
            ),
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        }
        contents[f"{info}/RECORD"] = "".join(f"{n},,\n" for n in (*contents, f"{info}/RECORD"))
        with zipfile.ZipFile(path, "w") as wheel:
            for member, content in contents.items():
                wheel.writestr(member, content)
        write({f"{path.name}.metadata": contents[f"{info}/METADATA"]}, self.folder)
        return path

    def add_torch(self, version, variant, targets):
        """Add a torch that the simulator can run. Without `+`, its name is as on PyPI."""
        claim = self.folder.parent / f"claim-{version}"
        filesystem.claim_torch(
            ImageSpec(torch=f"{version.split('+')[0]}+{variant}", targets=targets), claim
        )
        paths = (path for path in (claim / "torch").rglob("*") if path.is_file())
        return self.add(
            "torch", version, files={str(p.relative_to(claim)): p.read_text() for p in paths}
        )

    def add_source_release(self, name, version, files):
        with tarfile.open(self.folder / f"{name}-{version}.tar.gz", "w:gz") as archive:
            for member, content in files.items():
                info = tarfile.TarInfo(f"{name}-{version}/{member}")
                info.size = len(content.encode())
                archive.addfile(info, io.BytesIO(content.encode()))

    def add_under_another_version(self, wheel, version):
        """Add a real torch wheel, whose name and metadata say that it is of this version."""
        name = "-".join(["torch", version, *wheel.name.split("-")[2:]])
        (self.folder / name).symlink_to(wheel)
        metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        write({f"{name}.metadata": metadata}, self.folder)

    def downloads(self):
        return [unquote(path).rpartition("/")[2] for path in self.requests if path.endswith(".whl")]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append(self.path)
        _, kind, name, *_ = [*unquote(self.path).split("/"), ""]
        files = self.server.files()
        if kind == "files" and name in files:
            return self._send_file(files[name])
        rows = [
            {
                "filename": each,
                "url": f"/files/{quote(each)}",
                "hashes": {},
                "core-metadata": f"{each}.metadata" in files,
            }
            for each in sorted({file.removesuffix(".metadata") for file in files})
            if kind == "simple" and canonicalize_name(re.split(r"-(?=\d)", each)[0]) == name
        ]
        page = json.dumps({"meta": {"api-version": "1.0"}, "name": name, "files": rows}).encode()
        headers = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
        return self._send(200 if rows else 404, headers, io.BytesIO(page), len(page))

    do_HEAD = do_GET

    def _send_file(self, path):
        size, ranges = path.stat().st_size, self.server.sends_ranges
        asked = (
            re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if ranges else None
        )
        first, last = (
            (int(asked[1]), min(int(asked[2] or size), size - 1)) if asked else (0, size - 1)
        )
        headers = {"Content-Range": f"bytes {first}-{last}/{size}"} if asked else {}
        headers["Accept-Ranges"] = "bytes" if ranges else "none"
        with path.open("rb") as file:
            file.seek(first)
            self._send(206 if asked else 200, headers, file, last + 1 - first)

    def _send(self, status, headers, file, count):
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": count}.items():
            self.send_header(name, value)
        self.end_headers()
        while self.command == "GET" and (block := file.read(min(count, 1 << 18))):
            self.wfile.write(block)
            count -= len(block)
            self.server.bytes_sent += len(block)
