"""A pod's key goes only to a server that is verified, whatever certificates the image has."""

import base64
import io
import os
import ssl
import sys
import zipfile
from pathlib import Path

import certifi
import pytest

from podguard.system import transport
from podguard_entrypoint import archive, roots, web
from tests.support import run, write
from tests.support.proxies import intercepting_proxy

URL = "https://api.invalid/pod"


@pytest.fixture
def provider(serve, tmp_path, monkeypatch):
    """Yield the keys that a provider's API has seen, and its root. This machine then has none."""
    keys = []
    url = serve(lambda request: (keys.append(request.headers["Authorization"]), (200, {}, b""))[1])
    for name in web.CA_VARIABLES:
        monkeypatch.setenv(name, str(tmp_path / "none"))
    with intercepting_proxy(tmp_path, {"api.invalid": url}) as (address, certificate):
        monkeypatch.setenv("HTTPS_PROXY", address)
        yield keys, Path(certificate)


def archive_with(root, monkeypatch):
    monkeypatch.setattr(certifi, "where", lambda: str(root))
    return archive.build.__wrapped__()


@pytest.mark.parametrize("is_packed", [True, False])
def test_the_archive_trusts_the_roots_that_it_brings_and_no_others(
    provider, monkeypatch, is_packed
):
    keys, root = provider
    write({"agent.pyz": archive_with(root if is_packed else certifi.where(), monkeypatch)})
    code = "import sys; sys.path.insert(0, 'agent.pyz'); from podguard_entrypoint import web; "
    run(sys.executable, "-I", "-S", "-c", f"{code}web.request('DELETE', {URL!r}, key='key')")
    assert keys == (["Bearer key"] if is_packed else [])


def test_the_archive_has_all_of_certifis_roots():
    packed = zipfile.ZipFile(io.BytesIO(archive.build())).read(f"podguard_entrypoint/{roots.FILE}")
    ours = ssl.create_default_context(cadata=packed.decode())
    assert ours.get_ca_certs() == ssl.create_default_context(cafile=certifi.where()).get_ca_certs()


@pytest.mark.parametrize(
    ("agent", "arrives"), [("none", True), ("with the root", True), ("without it", False)]
)
def test_a_loader_does_without_roots_only_if_no_agent_has_come(
    provider, monkeypatch, agent, arrives
):
    keys, root = provider
    known = root if agent == "with the root" else certifi.where()
    write({"agent.pyz": b"" if agent == "none" else archive_with(known, monkeypatch)})
    ways = f'["KEY", [], [["POST", "{URL}", null]]]'.encode()
    monkeypatch.setenv("KEY", "key")
    monkeypatch.setenv("PODGUARD_POD_DIR", os.getcwd())
    monkeypatch.setenv("PODGUARD_POD_ENDING", base64.b64encode(ways).decode())
    one_call = "loader.time.sleep = lambda _: exit(0); loader.end_pod()"
    done = run(sys.executable, "-c", f"from podguard_entrypoint.agent import loader; {one_call}")
    assert (done.returncode, keys) == (0, ["Bearer key"] if arrives else []), done.stderr


@pytest.mark.parametrize("variable", web.CA_VARIABLES)
def test_the_launcher_trusts_a_private_authority_once_it_is_named(provider, monkeypatch, variable):
    _, root = provider
    with pytest.raises(transport.NoAnswerError, match="CERTIFICATE_VERIFY_FAILED"):
        transport.request("GET", URL, timeout=30)
    if variable == "SSL_CERT_DIR":
        write({"authorities/root.pem": root.read_bytes()})
        run("openssl", "rehash", root := Path("authorities").absolute())
    monkeypatch.setenv(variable, str(root))
    assert transport.request("GET", URL, timeout=30).status == 200
