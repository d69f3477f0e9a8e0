import string
from urllib.parse import quote, unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_yolo import InputError
from edge_yolo.core.addresses import Address, expanded, masked
from edge_yolo.media.cameras.camera import is_live, parse_camera
from edge_yolo.media.cameras.gst_pipelines import launch_line
from edge_yolo.service.page.access import Access
from edge_yolo.service.sinks.mqtt import Broker
from tests.streaming.doubles import PASSWORD, PASSWORD_PIECES

PASSWORDS = st.text(string.punctuation.replace("%", "") + " é1", max_size=8).map("Zq7{}Xv9".format)


@given(PASSWORDS, st.sampled_from(["127.0.0.1:554/a/b?c=1", "[::1]/x", "localhost:8554"]))
def test_any_punctuation_in_a_password_reaches_the_camera_and_no_name(password, place):
    for written in (password, quote(password, safe="")):
        camera = parse_camera(f"rtsp://admin:{written}@{place}")
        assert camera.name == f"rtsp://{place}"
        assert unquote(urlsplit(camera.address.url(credentials=True)).password) == password
        assert "Zq7" not in repr(camera) + launch_line(camera)


@pytest.mark.parametrize(
    "text",
    [
        f"cannot open 'rtsp://admin:{PASSWORD}@localhost/1'",
        f"rtsp:/admin:{PASSWORD}@localhost/1",
        "admin:Zq7/Xv9@localhost/1",
        "http://localhost/video.cgi?user=admin&pwd=Zq7&Xv9&rate=5",
        "rtsp://localhost/user=admin_password=Zq7Xv9_channel=1",
        'rtspsrc location=rtsp://localhost/1 user-pw="Zq7 ! Xv9" ! decodebin',
    ],
)
def test_malformed_addresses_and_passwords_in_settings_are_masked(text):
    assert "localhost" in masked(text)
    assert not any(piece in masked(text) for piece in PASSWORD_PIECES)


@pytest.mark.parametrize(
    "text", ["shots/a@2x.png: cannot be read", "hf://a/b/c.onnx", "Write rtsp://HOST:554/a."]
)
def test_other_text_is_left_alone(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    "source",
    [
        "rtsp://admin:554/Zq7@localhost",
        "rtsp://admin:Zq7@Xv9:x/1",
        "rtsp://admin:Zq7@",
        "rtsp://admin:Zq7@localhost:99999/",
        "rtps://admin:Zq7@localhost/1",
        "rtsp:/admin:Zq7@localhost/1",
        "admin:Zq7@localhost/1",
        "csi://0?size=big",
        "gst://",
    ],
)
def test_a_bad_source_gets_one_message_without_its_password(rig, edge_yolo, source):
    for arguments in (("m.onnx", source), ("m.onnx", source, "--debug"), (source, "demo://")):
        outcome = edge_yolo("detect", *arguments, "--backend", "cpu")
        assert outcome.status == 2
        assert "Zq7" not in outcome.err + outcome.out


def test_a_password_that_looks_like_a_port_and_a_path_is_not_guessed_at(rig, edge_yolo):
    assert "unclear where the password ends" in edge_yolo("detect", "m.onnx", "rtsp://a:554/b@localhost").err


def test_a_password_from_the_environment_is_taken_as_it_is(monkeypatch):
    monkeypatch.setenv("CAMERA_PASSWORD", "%41@/")
    assert Address.parse(expanded("rtsp://a:${CAMERA_PASSWORD}@localhost/1")).password == "%41@/"
    assert expanded("a$b$${CAMERA_PASSWORD}") == "a$b${CAMERA_PASSWORD}"


def test_a_sensor_that_argus_would_take_for_the_first_is_refused():
    with pytest.raises(InputError, match="from 0 to 255"):
        parse_camera("csi://256")


def test_a_file_named_like_a_camera_is_a_file(rig):
    (rig.folder / "0").touch()
    assert [is_live(source) for source in ("0", 1, "/dev/video2", "demo://", "a.mp4")] == [
        False,
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("source", "start"),
    [
        (
            "csi://1?size=1280x720&fps=60",
            "nvarguscamerasrc sensor-id=1 ! video/x-raw(memory:NVMM),format=NV12,width=1280,height=720,"
            "framerate=60/1 ! nvvidconv ! video/x-raw,format=BGRx",
        ),
        ("2?format=mjpeg", 'v4l2src device="/dev/video2" ! image/jpeg ! jpegdec ! videoconvert'),
        ("2?format=h264", 'v4l2src device="/dev/video2" ! video/x-h264 ! h264parse ! nvv4l2decoder'),
    ],
)
def test_options_reach_the_jetson_pipeline(source, start):
    assert launch_line(parse_camera(source)).startswith(start)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("localhost:1883", "mqtt://HOST"),
        ("mqtt://localhost/a/%23", "no \\+ or #"),
        ("mqtt://localhost?ca=x.pem", "mqtts://"),
        ("mqtts://localhost?ca=x.pem", "x.pem: there is no such file"),
        ("mqtt://localhost?qos=2", "only these options"),
    ],
)
def test_a_bad_broker_is_refused(url, message):
    with pytest.raises(InputError, match=message):
        Broker.parse(url)


def test_only_loopback_is_served_without_a_token(rig, monkeypatch):
    assert Access.parse("8080").host == "127.0.0.1"
    for address in ("0.0.0.0:8080", "[::]:8080", "board.local:8080"):
        with pytest.raises(InputError, match="EDGE_YOLO_TOKEN"):
            Access.parse(address)
    monkeypatch.setenv("EDGE_YOLO_TOKEN", "long enough")
    access = Access.parse("0.0.0.0:8080", hosts=["Board.example"])
    assert [access.knows_host(host) for host in ("192.0.2.7:80", "board.example", "other.example")] == [
        True,
        True,
        False,
    ]
    assert not Access.parse("8080").knows_host("192.0.2.7:8080")
