"""Orders the runs of all tabs. Gradio's own queue cannot tell a stopped run from a waiting one."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from cavia_jax.errors import Cancelled

POLL_SECONDS = 0.1


class RunQueue:
    """A first-in, first-out lock that a waiting run can leave."""

    def __init__(self) -> None:
        self._stop_events: deque[threading.Event] = deque()

    def __len__(self) -> int:
        return len(self._stop_events)

    @contextlib.contextmanager
    def acquire(self, stop_event: threading.Event) -> Iterator[None]:
        """Waits for all earlier runs. Raises Cancelled if `stop_event` is set before they end."""
        self._stop_events.append(stop_event)
        try:
            while self._stop_events[0] is not stop_event and not stop_event.is_set():
                stop_event.wait(POLL_SECONDS)
            if stop_event.is_set():
                raise Cancelled("The run was stopped before it started.")
            yield
        finally:
            self._stop_events.remove(stop_event)
