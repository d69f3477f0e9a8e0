import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("setup", "out", "err"),
    [
        ("pass", "", "edge-yolo: warning: hot\n"),
        ("logging.basicConfig(stream=sys.stdout, format='%(message)s')", "hot\n", ""),
        ("log.addHandler(logging.StreamHandler(sys.stdout))", "hot\n", ""),
        ("sys.stderr = None", "", ""),
        ("os.dup2(os.open('/dev/full', os.O_WRONLY), 2)", "", ""),
    ],
    ids=["no set-up", "a root handler", "a handler on our logger", "no stderr", "a full disk"],
)
def test_a_message_is_shown_once_at_most_and_the_work_goes_on(setup, out, err):
    imports = "import logging, os, sys; from edge_yolo.core.log import log"
    code = f"{imports}; {setup}; log.warning('hot'); print('on')"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == (f"{out}on\n", err)
