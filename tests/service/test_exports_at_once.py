"""Two runs that name one output."""

import json
import subprocess
import sys

from tests.servers import until
from tests.squares import save_picture


def test_a_second_run_is_kept_off_a_coco_file_that_is_being_collected(rig):
    save_picture(rig.folder / "a.png", (0, 1, 1))
    detect = [sys.executable, "-m", "edge_yolo", "detect", "--coco=c.json", "m.onnx"]
    first = subprocess.Popen([*detect, "demo://live?size=160x90&fps=2"])
    try:
        until(lambda: list(rig.folder.glob("c_images/*.png")))
        second = subprocess.run([*detect, "a.png"], capture_output=True, text=True)
    finally:
        first.terminate()
    assert (first.wait(), second.returncode, "another program is writing it" in second.stderr) == (0, 2, True)
    assert "demo" in json.loads((rig.folder / "c.json").read_text())["images"][0]["file_name"]
    assert subprocess.run([*detect, "a.png"]).returncode == 0
