"""Measures the time and memory of a process, or of one request to a running process. Requires Linux."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

TIMEOUT_SECONDS = 300


class Measurement(NamedTuple):
    """The resource usage of one case. `error` is empty if the case succeeded."""

    cpu_seconds: float = 0
    wall_seconds: float = 0
    peak_kib: int = 0
    error: str = ""


def measure_process(
    command_line: list[str],
    cwd: Path,
    env: dict[str, str],
    stdin: IO[bytes],
    output_path: Path,
    expected_exit_codes: list[int],
) -> Measurement:
    """Measures `command_line` and the children that it waits for, and writes its stdout to `output_path`."""
    stderr_path = output_path.with_suffix(".err")
    with output_path.open("wb") as stdout, stderr_path.open("wb") as stderr:
        start_time = time.monotonic()
        child = subprocess.Popen(command_line, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr)
        watchdog = threading.Timer(TIMEOUT_SECONDS, child.kill)
        watchdog.start()
        _, status, usage = os.wait4(child.pid, 0)
        wall_seconds = time.monotonic() - start_time
        child.returncode = os.waitstatus_to_exitcode(status)
        watchdog.cancel()

    error = ""
    if child.returncode not in expected_exit_codes:
        error = f"exit {child.returncode}: {read_excerpt(stderr_path) or read_excerpt(output_path)}"
    return Measurement(usage.ru_utime + usage.ru_stime, wall_seconds, usage.ru_maxrss, error)


def measure_request(pid: int, request: Callable[[], str]) -> Measurement:
    """Measures the server `pid` during `request`, which returns an error message or an empty string."""
    clock = (~pid << 3) | 2  # The clock ID that clock_getcpuclockid returns for `pid`.
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak resident size.
    initial_cpu_seconds = time.clock_gettime(clock)
    start_time = time.monotonic()
    error = request()
    wall_seconds = time.monotonic() - start_time
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    return Measurement(time.clock_gettime(clock) - initial_cpu_seconds, wall_seconds, int(peak_kib), error)


def read_excerpt(file: Path) -> str:
    """Returns the first 400 characters of `file` as a single line."""
    with file.open(errors="replace") as text:
        return " ".join(text.read(400).split())
