"""A real file system that is small enough to fill."""

import shutil
import subprocess

import pytest


class SmallDisk:
    def __init__(self, path):
        self.path, self._ballast = path, path / "ballast"

    @property
    def free(self):
        return shutil.disk_usage(self.path).free

    def fill(self, leaving=0):
        """As another program would, until `leaving` bytes are free."""
        with self._ballast.open("ab", buffering=0) as ballast:
            ballast.write(bytes(max(self.free - leaving, 0)))

    def empty(self):
        self._ballast.unlink()


@pytest.fixture
def small_disk(tmp_path):
    """Of 4 MiB."""
    path = tmp_path / "disk"
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield SmallDisk(path)
    subprocess.run(["umount", "--lazy", path], check=True)
