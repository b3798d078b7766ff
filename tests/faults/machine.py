"""A disk that really fills, and a clock that steps, for the processes under test alone. Linux only."""

import errno
import os
import shutil
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

_PRIVATE = "STEPSEAL_TEST_PRIVATE_MOUNTS"
_DISK_BYTES = 8 * 2**30  # Memory is taken only as it is written.


def enter_private_mounts():
    """Run this program again where it may mount disks that nobody else sees, and that go when it ends."""
    if _PRIVATE not in os.environ:
        command = ["unshare", "--map-root-user", "--mount", *sys.orig_argv]
        command[3] = sys.executable
        os.execvpe(command[0], command, os.environ | {_PRIVATE: "1"})


class Disk:
    def __init__(self, folder):
        assert _PRIVATE in os.environ
        self.folder = folder
        folder.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_DISK_BYTES}", "tmpfs", folder], check=True)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:  # What is on it would go with this process.
            shutil.copytree(self.folder, self.folder.with_suffix(".kept"))
        subprocess.run(["umount", "--lazy", self.folder], check=True)

    @contextmanager
    def full(self):
        """Yields a function that takes whatever room has come free since."""
        filler = self.folder / "filler"

        def fill():
            try:
                with filler.open("ab", buffering=0) as file:
                    while True:
                        file.write(bytes(2**16))
            except OSError as error:
                assert error.errno == errno.ENOSPC

        self._resize(shutil.disk_usage(self.folder).used + 2**25)
        fill()
        try:
            yield fill
        finally:
            filler.unlink()
            self._resize(_DISK_BYTES)

    def _resize(self, size_bytes):
        command = ["mount", "--options-mode=ignore", "-o", f"remount,size={size_bytes}", self.folder]
        subprocess.run(command, check=True)


class Clock:
    """The wall clock of processes that are started with `env`."""

    def __init__(self, file):
        library = file.with_name("stepped_clock.so")
        if not library.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            source = Path(__file__).with_name("stepped_clock.c")
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        self._file = file
        file.write_bytes(bytes(8))
        self.env = {"LD_PRELOAD": str(library), "STEPSEAL_TEST_CLOCK": str(file)}

    def set(self, ahead_s):
        with self._file.open("r+b") as file:
            file.write(struct.pack("q", ahead_s))
