"""The errors that users see. Each message says what was found, what was expected and what to do next."""

import importlib


class EdgeYoloError(Exception):
    """Base of every expected failure. The command line prints the message and exits with `exit_status`."""

    exit_status = 2


class InputError(EdgeYoloError, ValueError):
    """A frame, file or option cannot be used."""


class ModelError(InputError):
    """A model or engine cannot be read, recognised or built."""


class SetupError(EdgeYoloError, RuntimeError):
    """The machine lacks something, or what it has is broken."""

    fix: str | None = None  # the end of the message, where this cause has a fix of its own

    @classmethod
    def with_fix(cls, cause: str, fix: str) -> "SetupError":
        error = cls(f"{cause}. {fix}")
        error.fix = fix
        return error


class CheckError(EdgeYoloError):
    """The work ran, and its result failed a check."""

    exit_status = 1


def one_line(message: object) -> str:
    """Another library's error, fit to stand inside one of ours."""
    return " ".join(str(message).split())


def require_extra(extra: str, feature: str, *modules: str) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise SetupError(
                f"{feature} needs the {extra} extra ({error}). In the checkout, run: pip install '.[{extra}]'"
            ) from None
