"""rtsps:// and https:// cameras, through PyAV and through a Jetson's pipelines."""

import ssl
from contextlib import closing

import pytest

from edge_yolo.media.cameras.camera import authorities_file
from tests.servers import self_signed
from tests.streaming.doubles import bgr

pytestmark = pytest.mark.servers


@pytest.fixture(params=["rtsps", "https"])
def serve(request, rig, either_machine):
    """Starts a camera with a certificate for `host`. Gives its URL and the certificate."""
    rig.needs(programs=["openssl"])

    def start(host):
        tls = self_signed(rig.folder / "camera.pem", host)
        if request.param == "rtsps":
            return rig.camera(tls=tls).start().secure_url, tls[0].name
        return f"{rig.web_camera(bgr((0, 2, 1)), tls=tls).url}/live", tls[0].name

    return start


def test_a_trusted_camera_is_read(serve, detector, monkeypatch):
    url, certificate = serve("127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    with closing(detector.stream(url)) as results:
        assert next(results).detections.labels == ["red"]


@pytest.mark.parametrize(("host", "trusted"), [("127.0.0.1", False), ("127.0.0.2", True)])
def test_an_unknown_certificate_or_another_hosts_is_refused(serve, edge_yolo, monkeypatch, host, trusted):
    url, certificate = serve(host)
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
    outcome = edge_yolo("detect", "m.onnx", url, "--backend", "cpu", "--duration", 1)
    assert (outcome.status, outcome.lines) == (2, [])
    assert "SSL_CERT_FILE" in outcome.err


def test_a_file_of_no_certificates_trusts_no_camera(serve, edge_yolo, monkeypatch):
    url, _ = serve("127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", "m.onnx")
    outcome = edge_yolo("detect", "m.onnx", url, "--backend", "cpu", "--duration", 1)
    assert (outcome.status, outcome.lines) == (2, [])
    assert "SSL_CERT_FILE" in outcome.err


def test_jetpack_6_has_authorities_although_openssls_own_file_is_missing(monkeypatch):
    paths = ssl.get_default_verify_paths()._replace(cafile=None, openssl_capath="/usr/lib/ssl/certs")
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    assert authorities_file() == "/usr/lib/ssl/certs/ca-certificates.crt"
