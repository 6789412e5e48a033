"""Images made by hand, and a real registry to push them to."""

import contextlib
import gzip
import hashlib
import io
import json
import subprocess
import tarfile
import zipfile

import urllib3

from podguard.system.transport import free_port

from . import eventually, parts, run

LOGIN = ("user", "pass:word")
SITE = "usr/local/lib/python3.11/dist-packages"


def answers(url):
    with contextlib.suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", url, retries=False)
    return None


def layer(files, prefix=SITE, compress=gzip.compress):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(f"{prefix}/{name}")
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, io.BytesIO(data))
    return compress(buffer.getvalue())


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Registry:
    def __init__(self, folder, password):
        self.host = f"127.0.0.1:{free_port()}"
        self.log = folder / "log"
        self._headers = urllib3.make_headers(basic_auth=":".join(LOGIN)) if password else {}
        storage = {"filesystem": {"rootdirectory": str(folder / "data")}}
        config = {"version": "0.1", "storage": storage, "http": {"addr": self.host}}
        if password:
            run(parts.program("htpasswd"), "-Bbc", folder / "users", *LOGIN)
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "users")}}
        (folder / "config.yml").write_text(json.dumps(config))
        with self.log.open("w") as log:
            command = [parts.program("docker-registry"), "serve", folder / "config.yml"]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        eventually(lambda: answers(f"http://{self.host}/v2/"))

    def close(self):
        self._process.kill()
        self._process.wait()

    def push(self, name, layers, cpus=("amd64",), history=(), **config):
        """Push an index with one image for each CPU, and return the image's full name."""
        repository, tag = name.split(":")
        blobs = [self._blob(repository, data, "layer.v1.tar+gzip") for data in layers]
        manifests = []
        for cpu in cpus:
            platform = {"architecture": cpu, "os": "linux"}
            document = platform | {
                "config": config,
                "history": [{"created_by": step} for step in history],
                "rootfs": {"type": "layers", "diff_ids": [blob["digest"] for blob in blobs]},
            }
            described = self._blob(repository, json.dumps(document).encode(), "config.v1+json")
            manifest = self._manifest(repository, None, "manifest", config=described, layers=blobs)
            manifests.append(manifest | {"platform": platform})
        self._manifest(repository, tag, "index", manifests=manifests)
        return f"{self.host}/{name}"

    def _blob(self, repository, data, kind):
        url = f"http://{self.host}/v2/{repository}/blobs/uploads/"
        place = self._send("POST", url).headers["Location"]
        self._send("PUT", f"{place}&digest={digest(data)}", data, "application/octet-stream")
        return {
            "mediaType": f"application/vnd.oci.image.{kind}",
            "digest": digest(data),
            "size": len(data),
        }

    def _manifest(self, repository, tag, kind, **fields):
        media_type = f"application/vnd.oci.image.{kind}.v1+json"
        data = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
        url = f"http://{self.host}/v2/{repository}/manifests/{tag or digest(data)}"
        self._send("PUT", url, data, media_type)
        return {"mediaType": media_type, "digest": digest(data), "size": len(data)}

    def _send(self, method, url, body=None, kind=None):
        headers = self._headers | ({"Content-Type": kind} if kind else {})
        answer = urllib3.request(method, url, body=body, headers=headers, timeout=120)
        assert answer.status < 300, answer.data
        return answer


def wheel_as_layer(wheel, keep=lambda name: True):
    """Return a wheel's files as an installed layer, compressed quickly."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(wheel) as files, tarfile.open(
        fileobj=buffer, mode="w:gz", compresslevel=1
    ) as tar:
        for name in sorted(filter(keep, files.namelist())):
            member = tarfile.TarInfo(f"{SITE}/{name}")
            member.size = files.getinfo(name).file_size
            if not name.endswith("/"):
                tar.addfile(member, files.open(name))
    return buffer.getvalue()
