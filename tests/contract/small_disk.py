"""A real filesystem that is small enough to fill: a tmpfs in a mount namespace of its own."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path


class NotPermitted(Exception):
    pass


class SmallDisk:
    """A command that starts with `prefix` sees it at `folder`. We see it at `outside`."""

    def __init__(self, folder, megabytes):
        folder.mkdir()
        script = f'mount -t tmpfs -o size={megabytes}m small "$0" && echo mounted && exec cat'
        try:
            self._holder = subprocess.Popen(
                ["unshare", "-rm", "sh", "-c", script, folder], stdin=-1, stdout=-1, stderr=-2
            )
        except FileNotFoundError:
            raise NotPermitted("unshare is not installed") from None
        if (said := self._holder.stdout.readline()) != b"mounted\n":
            self.close()
            raise NotPermitted(f"a tmpfs cannot be mounted here: {said.decode().strip()}")
        self.folder, self.outside = folder, Path(f"/proc/{self._holder.pid}/root{folder}")
        self.prefix = [
            "nsenter",
            f"-t{self._holder.pid}",
            "-U",
            "-m",
            "--preserve-credentials",
            "-w.",
        ]

    def close(self):
        self._holder.communicate()

    def fill(self):
        with suppress(OSError), (self.outside / "filler").open("ab", buffering=0) as file:
            room = os.statvfs(self.outside)
            with suppress(OSError):  # far quicker than writing, but all or nothing
                os.posix_fallocate(
                    file.fileno(), file.tell(), room.f_bavail * room.f_frsize - 2**20
                )
            while True:
                file.write(bytes(2**16))

    def free(self, size=None):
        """Gives back so many bytes, or all."""
        filler = self.outside / "filler"
        os.truncate(filler, max(0, filler.stat().st_size - size) if size else 0)

    @contextmanager
    def full(self):
        self.fill()
        try:
            yield
        finally:
            self.free()
