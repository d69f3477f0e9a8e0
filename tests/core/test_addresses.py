import os
import random
import re
import string
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_yolo import InputError
from edge_yolo.core import addresses
from edge_yolo.core.addresses import Address, expanded, masked
from edge_yolo.media.cameras.camera import is_live, parse_camera
from edge_yolo.media.cameras.gst_pipelines import launch_line
from edge_yolo.service.page.access import Access
from edge_yolo.service.sinks.mqtt import Broker
from tests.streaming.doubles import PASSWORD, PASSWORD_PIECES

PASSWORDS = st.text(string.punctuation.replace("%", "") + " é1", max_size=8).map("Zq7{}Xv9".format)


@given(PASSWORDS, st.sampled_from(["127.0.0.1:554/a/b?channel=1", "[::1]/x", "localhost:8554"]))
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
        "rtsp//admin:Zq7@localhost/1",
        "localhost/v.cgi?sig=Zq7",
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
            "nvarguscamerasrc name=camera sensor-id=1 "
            "! video/x-raw(memory:NVMM),format=NV12,width=1280,height=720,"
            "framerate=60/1 ! nvvidconv ! video/x-raw,format=BGRx",
        ),
        ("2?format=mjpeg", 'v4l2src name=camera device="/dev/video2" ! image/jpeg ! jpegdec ! videoconvert'),
        (
            "2?format=h264",
            'v4l2src name=camera device="/dev/video2" ! video/x-h264 ! h264parse ! nvv4l2decoder',
        ),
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


@pytest.fixture(autouse=True)
def own_key(tmp_path, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "state"))
    addresses._fingerprint_key.cache_clear()


@pytest.mark.parametrize(
    "source",
    [
        *(f"http://localhost/v.cgi?{key}=Zq7Xv9" for key in ("sig", "jwt", "X-Amz-Signature", "unheard-of")),
        "http://localhost/v.cgi?Zq7Xv9",
        "http://localhost/v.cgi?pwd=Zq7&Xv9=1",
        "http://localhost?pwd=Zq7@Xv9",
        "http://localhost/v.cgi?channel=Zq7Xv9",
        "http://localhost/v.cgi#Zq7",
        "https://Zq7Xv9@localhost/v.cgi",
        "rtsps://localhost:7441/aZq7dE5fG7hIXv9l?enableSrtp",
        "rtsp://localhost/user=admin&code=Zq7/Xv9&channel=1",
        "gst://souphttpsrc location=http://localhost/a?sig=Zq7 cookies=Xv9 ! decodebin",
        'gst://srtsrc uri="srt://localhost:1?streamid=Zq7" unheard-of = "a ! Xv9" ! decodebin',
    ],
)
def test_only_what_is_known_to_be_harmless_is_shown(source):
    name = parse_camera(source).name
    for text in (name, masked(f"cannot open '{source}': refused")):
        assert "localhost" in text
        assert not any(piece in text for piece in PASSWORD_PIECES)
    assert masked(f"{name}: no frame came.") == f"{name}: no frame came."


@pytest.mark.parametrize(
    "source",
    [
        "rtsp://192.0.2.1:554/Streaming/Channels/101",
        "rtsp://192.0.2.1/cam/realmonitor?channel=1&subtype=0",
        "rtsp://192.0.2.1/h264Preview_01_main",
        "rtsp://192.0.2.1/axis-media/media.amp?videocodec=h264&resolution=1280x720",
        "rtsp://nvr.example:8554/front_door",
        "http://192.0.2.1/mjpg/video.mjpg",
        "http://192.0.2.1/live/index.m3u8",
        "gst://v4l2src device=/dev/video0 ! video/x-raw, width=640, height=480 ! videoconvert",
        "gst://filesrc location=/data/DJI_0001.MP4 ! decodebin",
    ],
)
def test_the_usual_addresses_keep_their_names(source):
    assert parse_camera(source).name == source


def test_random_keys_in_a_path_are_masked():
    generator = random.Random(0)
    for alphabet in (string.ascii_letters + string.digits, string.hexdigits[:16], string.ascii_lowercase):
        for key in ("".join(generator.choices(alphabet, k=16)) for _ in range(500)):
            assert key not in parse_camera(f"rtsp://localhost/live/{key}").name


def test_masked_names_differ_outlast_a_restart_and_need_this_machines_key(tmp_path, monkeypatch):
    def names():
        addresses._fingerprint_key.cache_clear()
        return [parse_camera(f"http://localhost/v?sig={number}").name for number in range(3)]

    first = names()
    assert len(set(first)) == 3
    assert names() == first
    assert [path.stat().st_mode & 0o077 for path in (tmp_path / "state").iterdir()] == [0]
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "another machine"))
    assert not set(names()) & set(first)


@given(PASSWORDS)
def test_a_variable_is_quoted_for_where_it_stands(password):
    with mock.patch.dict(os.environ, PW=password, BASE="http://localhost:81"):
        camera = parse_camera(expanded("${BASE}/a/${PW}?pwd=${PW}&channel=2"))
    sent = urlsplit(camera.address.url(credentials=True))
    assert (sent.netloc, unquote(sent.path)) == ("localhost:81", f"/a/{password}")
    assert parse_qsl(sent.query) == [("pwd", password), ("channel", "2")]
    assert re.fullmatch(r"http://localhost:81/a/\*{3}\w{8}\?channel=2&\*{3}", camera.name)


def test_a_variable_is_masked_even_if_it_looks_like_a_word(monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    for source in ("rtsp://localhost/${KEY}/1", "gst://rtspsrc location=rtsp://localhost/${KEY} ! decodebin"):
        assert "sesame" not in parse_camera(expanded(source)).name


@pytest.mark.servers
@pytest.mark.parametrize("written", ["${PW}", '"${PW}"'])
def test_a_variable_in_a_pipeline_stays_one_value(gst, monkeypatch, written):
    monkeypatch.setenv("PW", PASSWORD + " ! \\")
    camera = parse_camera(expanded(f"gst://rtspsrc name=it user-pw={written} ! fakesink"))
    assert gst.parse_launch(camera.target).get_by_name("it").get_property("user-pw") == PASSWORD + " ! \\"
    assert not any(piece in camera.name for piece in PASSWORD_PIECES)


def test_addresses_in_our_own_advice_are_not_masked():
    package = Path(addresses.__file__).parents[1]
    urls = {
        url for file in package.rglob("*.py") for url in re.findall(r"https://[\w./-]+", file.read_text())
    }
    assert urls
    assert {masked(url) for url in urls} == urls
