"""rtsps:// and https:// cameras, through PyAV and through a Jetson's pipelines."""

import ssl
from contextlib import closing

import av
import pytest

from edge_yolo.media.cameras.camera import authorities_file
from tests.clips import save_clip
from tests.servers import self_signed, until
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


@pytest.mark.parametrize("way", ["https playlist", "http playlist", "redirect"])
def test_nothing_is_fetched_from_an_unverified_server_that_a_camera_points_to(rig, monkeypatch, way):
    rig.needs(programs=["openssl"])
    trusted = self_signed(rig.folder / "camera.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted[0]))
    camera = rig.web_camera(bgr(), tls=trusted if way == "https playlist" else None)
    stranger = rig.web_camera(bgr(), tls=self_signed(rig.folder / "stranger.pem"))
    save_clip(rig.folder / "a.ts", bgr())
    (rig.folder / "a.m3u8").write_text(
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{stranger.url}/a.ts\n#EXT-X-ENDLIST\n"
    )
    feed = rig.feed(f"{camera.url}/to?{stranger.url}/live" if way == "redirect" else f"{camera.url}/a.m3u8")
    until(lambda: feed.state == "down")
    assert (stranger.requests, feed.captured) == ([], 0)
    assert "cannot verify" in feed.reason or av.library_versions["libavformat"][0] >= 63
