"""Keeping what C libraries print out of a program's results."""

import ctypes
import platform


def send_c_stdout_to_stderr() -> None:
    """NVIDIA's GStreamer elements chatter on C's stdout, which would spoil JSON lines.

    Python's stdout is not affected. This changes the whole process, so it is for the process's owner to call.
    """
    if platform.libc_ver()[0] == "glibc":  # elsewhere the pointer is constant, or has another name
        libc = ctypes.CDLL(None)
        ctypes.c_void_p.in_dll(libc, "stdout").value = ctypes.c_void_p.in_dll(libc, "stderr").value
