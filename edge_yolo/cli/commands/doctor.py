"""edge-yolo doctor"""

import getpass
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from edge_yolo.cli.output import json_text, print_result, printable
from edge_yolo.core.errors import CheckError

if TYPE_CHECKING:
    from edge_yolo.doctor.installation import Finding

REPORT_VERSION = 1

_SELF_TEST_NEEDS = ("onnx", "onnxruntime", "cv2")
_BACKENDS = {
    "tensorrt": "Models run on TensorRT.",
    "cpu": "Models run on the CPU.",
    None: "The GPU is not usable yet.",
}


def command(
    json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    self_test: Annotated[
        bool,
        Option("--self-test", help="Also build, check and time a small model in each precision."),
    ] = False,
) -> None:
    """Show what is installed, what is missing, and the fix."""
    import logging

    import msgspec

    from edge_yolo.core.log import log
    from edge_yolo.doctor.installation import backend_for_auto, examine

    findings: list[Finding] = []

    def show(finding: "Finding") -> None:
        findings.append(msgspec.structs.replace(finding, detail=_anonymous(finding.detail)))
        if not json:
            print_result(_lines(findings[-1]))

    def leaves_the_report_whole(record: logging.LogRecord) -> bool:
        """The builds' progress lines would come between the rows, and they hold full paths."""
        return record.levelno > logging.INFO or record.pathname == __file__ or log.isEnabledFor(logging.DEBUG)

    for finding in examine():
        show(finding)
    backend = backend_for_auto(findings)
    if self_test and backend and all(f.status == "ok" for f in findings if f.name in _SELF_TEST_NEEDS):
        from edge_yolo.doctor.self_test import expected_duration
        from edge_yolo.doctor.self_test import self_test as run_self_test

        log.info("%s", expected_duration())
        log.addFilter(leaves_the_report_whole)
        try:
            for finding in run_self_test():
                show(finding)
                if json:  # stdout holds one document, which can only come last
                    log.info("%s: %s", finding.name, finding.status)
        finally:
            log.removeFilter(leaves_the_report_whole)
    problems = [finding.name for finding in findings if finding.status == "problem"]
    if json:
        report = {"version": REPORT_VERSION, "ok": not problems, "backend": backend, "findings": findings}
        print_result(json_text(msgspec.to_builtins(report)))
    else:
        print_result(f"\n{_BACKENDS[backend]}")
    if problems:
        raise CheckError(f"to be fixed: {', '.join(problems)}.")


def _lines(finding: "Finding") -> str:
    line = f"{finding.status:8} {finding.name:16} {printable(finding.detail)}"
    return f"{line}\n{'':8} {'':16} {finding.fix}" if finding.fix else line


def _anonymous(text: str) -> str:
    """The report is for pasting into bugs, and a user's name may be any part of a path but a system one."""

    def shortened(found: re.Match[str]) -> str:
        path = found[0]
        return path if path.startswith(("/usr/", "/lib/", "/etc/", "/dev/")) else f".../{Path(path).name}"

    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name
        if (home := Path.home()).name:
            text = re.sub(rf"{re.escape(str(home))}(?![\w.-])", "~", text)
        text = re.sub(rf"/{re.escape(getpass.getuser())}(?![\w.-])", "/USER", text)
    return re.sub(r"(?<![\w~:/.])/[^\s:'\"]+/[^\s:'\"]*", shortened, text)
