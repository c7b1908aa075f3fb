"""Runs code in a new process and watches its memory. Linux only."""

import json
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

_FRAME = """
import json, sys, time
{setup}
start, cpu = time.perf_counter(), time.process_time()
{work}
print(json.dumps([time.perf_counter() - start, time.process_time() - cpu]))
"""


def measure(setup, work, cap=None, **environment):
    """Wall and CPU seconds of `work`, and the process's peak memory in MB, leaving out mapped files."""
    limit = cap and (lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)))
    command, peak = [sys.executable, "-c", _FRAME.format(setup=setup, work=work)], 0
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env={**os.environ, **environment}, preexec_fn=limit
    ) as child:
        while child.poll() is None:
            resident = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text())
            peak = max(peak, int(resident[1]) if resident else 0)
            time.sleep(0.02)
        if child.returncode:
            raise RuntimeError(f"exit status {child.returncode}: {work}")
        return *json.loads(child.stdout.readlines()[-1]), peak / 1024
