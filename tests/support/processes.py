"""Runs Python in another process."""

import os
import socket
import subprocess
import sys

from .records import ROOT


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in extra.items()}}


def python(*argv, cwd=None, status=0, **extra):
    done = subprocess.run(
        [sys.executable, *map(str, argv)],
        cwd=cwd,
        env=environment(**extra),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert status is None or done.returncode == status, done.stdout[-2000:] + done.stderr[-12000:]
    return done


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
