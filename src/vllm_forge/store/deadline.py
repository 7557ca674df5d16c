"""A limit on how long an answer takes. A client's own timeout starts anew with each byte."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from vllm_forge.errors import DownloadError
from vllm_forge.reporter import WAITS

NOTE_SECONDS = 20.0
Answer = TypeVar("Answer")


class TooSlow(DownloadError):
    pass


def within(
    seconds: float, host: str, get: Callable[[], Answer], pulse: Callable[[], None] = lambda: None
) -> Answer:
    """`get` may be left running, so it must change no file. `pulse` can end the wait by raising."""
    answer: Future[Answer] = Future()

    def work() -> None:
        try:
            answer.set_result(get())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    began, notes = time.monotonic(), 1
    while not wait([answer], min(1, seconds, NOTE_SECONDS)).done:
        if (waited := time.monotonic() - began) >= seconds:
            raise TooSlow(
                f"{host} sent too little in {seconds:.0f} seconds, and did not finish.",
                "Run the same command again to resume. If it stalls again, try another mirror.",
            )
        if waited >= NOTE_SECONDS * notes:
            notes += 1
            WAITS.warning(f"waiting for {host}: {waited:.0f} of {seconds:.0f} seconds")
        pulse()
    return answer.result()
