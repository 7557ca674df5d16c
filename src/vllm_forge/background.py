"""Do a second piece of work while the main one runs. If either fails, the other is stopped."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm_forge import process
from vllm_forge.context import Context

_SECONDS_TO_STOP = 10
"""Its children end at once, but a download or a wait for a lock does not."""


@contextmanager
def in_background(ctx: Context, work: Callable[[Context], object]) -> Iterator[Callable[[], None]]:
    """Gives a function that waits for `work`, and raises its error."""
    stop, errors = threading.Event(), list[BaseException]()

    def run(own: Context) -> None:
        try:
            with process.stopping_on(stop):
                work(own)
        except BaseException as error:
            errors.append(error)
            stop.set()

    def wait() -> None:
        thread.join()
        own.log.hand_over_to(ctx.log)
        if errors:
            raise errors[0]
        ctx.log.mark_recovered()

    with ctx.store.scratch() as scratch:
        own = copy.copy(ctx)
        own.log = process.Log(scratch / "log")  # or the lines of both would mix
        thread = threading.Thread(target=run, args=[own], daemon=True)
        thread.start()
        try:
            with process.stopping_on(stop):
                yield wait
        except process.Stopped:
            wait()
            raise
        finally:
            stop.set()
            thread.join(_SECONDS_TO_STOP)
