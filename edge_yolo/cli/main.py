"""The `edge-yolo` program: its commands, and how a failure becomes a message and an exit status."""

import importlib
import inspect
import os
import platform
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from edge_yolo.cli.options import Flags
from edge_yolo.core.errors import EdgeYoloError
from edge_yolo.core.files import unwritable

COMMANDS = (
    "demo",
    "inspect",
    "doctor",
    "build",
    "convert",
    "detect",
    "run",
    "events",
    "eval",
    "anchors",
    "profile",
)

_INTERRUPTED, _BUG = 130, 3  # exit statuses

Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback with any error.")]


class _MaskingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Usage errors repeat what was typed, such as a camera's address in the wrong place."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            from edge_yolo.core.addresses import masked

            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = masked(message)
            raise


def main(arguments: list[str] | None = None) -> None:
    """Always ends in SystemExit."""
    app = typer.Typer(
        cls=_MaskingGroup,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # rich's help takes longer to import than all the rest of --help
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_program)
    for name in COMMANDS:
        module = importlib.import_module(f"edge_yolo.cli.commands.{name}")
        app.command(name)(_as_typer_command(module.command, owns_process=arguments is None))
    # With stdout closed, a command that prints gets its message, and any other works.
    sys.stdout = sys.stdout or open(os.devnull)  # noqa: PTH123, SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: PTH123, SIM115 - or print() would use stdout
    try:
        app(arguments, prog_name="edge-yolo")
    except OSError as error:
        _exit_for_lost_help(error)
    except SystemExit as ending:
        if isinstance(ending.__context__, BrokenPipeError):  # typer turns this one into a silent exit
            _exit_for_lost_help(ending.__context__)
        if arguments is None and isinstance(ending.code, int):  # the process is ours to end
            _leave_frozen_cameras(ending.code)
        raise


def _exit_for_lost_help(error: OSError) -> NoReturn:
    """For --help and --version. Commands report their own failed writes."""
    sys.stdout = None  # or Python would try it again at exit
    print(f"edge-yolo: error: {unwritable('stdout', error)}", file=sys.stderr)
    sys.exit(EdgeYoloError.exit_status)


def _leave_frozen_cameras(status: int) -> None:
    """Every output is closed by now, and an ordinary exit would wait seconds for a reader to time out."""
    if any(thread.name == "edge-yolo-read" for thread in threading.enumerate()):
        os._exit(status)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"edge-yolo {version('edge-yolo')}", flush=True)
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
    debug: Debug = False,
) -> None:
    """Deploy YOLO detectors on NVIDIA Jetson, desktop GPUs and CPUs. Start with: edge-yolo demo"""


def _as_typer_command(command: Callable[..., None], owns_process: bool) -> Callable[..., None]:
    """Spread each Flags parameter into its flags, add --debug, and report failures."""
    own = inspect.signature(command, eval_str=True).parameters
    groups = {name: p.annotation for name, p in own.items() if p.annotation in Flags.__subclasses__()}

    def run(typer_context: typer.Context, debug: bool, **values: Any) -> None:
        if owns_process:
            _send_c_stdout_to_stderr()
        try:
            for name, group in groups.items():
                values[name] = group(**{key: values.pop(key) for key in group.keys})
            command(**values)
        except (typer.Exit, typer.BadParameter):
            raise
        except (Exception, KeyboardInterrupt) as error:
            from edge_yolo.core.addresses import masked

            if debug or typer_context.find_root().params["debug"]:
                print(masked(traceback.format_exc()), end="", file=sys.stderr)
            message, status = _explain(error)
            print(f"edge-yolo: {masked(message)}", file=sys.stderr)
            raise typer.Exit(status) from None

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter("typer_context", keyword, annotation=typer.Context),
        *(parameter for name, parameter in own.items() if name not in groups),
        *(parameter for group in groups.values() for parameter in group.parameters()),
        inspect.Parameter("debug", keyword, default=False, annotation=Debug),
    ]
    run.__signature__ = inspect.Signature([p.replace(kind=keyword) for p in parameters])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__doc__ = command.__doc__
    return run


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted.", _INTERRUPTED
    if isinstance(error, EdgeYoloError):
        return f"error: {error}", error.exit_status
    if isinstance(error, OSError):
        return f"error: {error}", EdgeYoloError.exit_status
    return f"unexpected {type(error).__name__}: {error}. Run it again with --debug, and report a bug.", _BUG


def _send_c_stdout_to_stderr() -> None:
    """NVIDIA's GStreamer elements chatter on C's stdout, which would spoil JSON lines.

    Python's stdout is not affected.
    """
    import ctypes

    if platform.libc_ver()[0] == "glibc":  # elsewhere the pointer is constant, or has another name
        libc = ctypes.CDLL(None)
        ctypes.c_void_p.in_dll(libc, "stdout").value = ctypes.c_void_p.in_dll(libc, "stderr").value
