"""The way to a running firmware: bytes in both directions, with a deadline."""

import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Stopped(Exception):
    """The firmware did not finish a request. The text completes "The firmware ..."."""


class Link(ABC):
    """A process's pipes, a serial port, or a debugger. Each raises Stopped when time runs out."""

    _allowed = _deadline = 0.0

    def allow(self, seconds: float) -> None:
        """Sets how long the transfers from now on may take together."""
        self._allowed, self._deadline = seconds, time.monotonic() + seconds

    def seconds_left(self) -> float:
        return min(max(self._deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)

    def silence(self) -> Stopped:
        return Stopped(
            f"gave no answer for {self._allowed:g} s (if it is only slow, raise the option timeout)"
        )

    @abstractmethod
    def send(self, data: bytes) -> None: ...

    @abstractmethod
    def receive(self, size: int) -> bytes:
        """Exactly so many bytes."""

    @abstractmethod
    def close(self) -> None:
        """Ends any process of its own. Safe to call twice."""


class Inbox(Generic[T]):
    """Reads a blocking source in a thread, since not every system can wait on a pipe for a time."""

    def __init__(self, items: Iterable[T]) -> None:
        self._queue = queue.SimpleQueue[T | None]()
        self.thread = in_background(self._fill, items)

    def _fill(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                self._queue.put(item)
        finally:
            self._queue.put(None)

    def take(self, link: Link) -> T | None:
        """The next item, within the link's deadline. None once the source has ended."""
        try:
            item = self._queue.get(timeout=link.seconds_left())
        except queue.Empty:
            raise link.silence() from None
        if item is None:
            self._queue.put(None)
        return item


def in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
