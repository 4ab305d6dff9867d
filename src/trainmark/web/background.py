"""Asks questions that may hang, such as of a scheduler or another host, without holding up a page."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class BackgroundAnswers(Generic[T]):
    """Keeps the latest answer to each question, and asks one question at a time."""

    def __init__(self, wait_seconds: float) -> None:
        self._wait_seconds = wait_seconds
        self._answers: dict[Hashable, tuple[T, float]] = {}  # each with the time when it expires
        self._asking = threading.Lock()

    def get(self, key: Hashable, ask: Callable[[], T], keep_seconds: Callable[[T], float]) -> T | None:
        """Return the latest answer, after asking again if it is too old. Return None if there is none yet."""

        def store() -> None:
            try:
                answer = ask()
                self._answers[key] = (answer, time.monotonic() + keep_seconds(answer))
            finally:
                self._asking.release()

        _, expires = self._answers.get(key, (None, -math.inf))
        if time.monotonic() >= expires and self._asking.acquire(blocking=False):
            (thread := threading.Thread(target=store, daemon=True)).start()
            thread.join(self._wait_seconds)
        return self._answers[key][0] if key in self._answers else None
