"""End every process of a session. ninja and vLLM leave their process group, but not their session.

Run as a script, it reads a session's number and ends that session once its input closes. The kernel
closes it when the toolkit dies, so not even `kill -9` leaves a compiler running. The script gets
the standard library alone.
"""

import os
import signal
import sys
import time

_GRACE_SECONDS = 5
"""For make and ninja to delete what they have half written."""


def _members(session: int) -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123
                state, _, _, leader, *_ = file.read().rpartition(b")")[2].split()
        except (OSError, ValueError):
            continue
        if int(leader) == session and state != b"Z":
            found.append(int(pid))
    return found


def end(session: int) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        told: set[int] = set()
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            if not (living := _members(session)):
                return
            for pid in set(living) - told:  # one may have started another meanwhile
                told.add(pid)
                try:
                    os.kill(pid, number)
                except OSError:
                    continue
            time.sleep(0.02)


if __name__ == "__main__" and (text := sys.stdin.read()):
    end(int(text))
