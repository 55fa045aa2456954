"""Hides upstream's warnings and log lines, unless MCU_VERBOSE is set."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mcu_core.base.errors import McuWarning, warn

VERBOSE = "MCU_VERBOSE"
_LOCK = threading.RLock()


def is_verbose() -> bool:
    return os.environ.get(VERBOSE, "0") not in ("", "0")


@contextmanager
def upstream_logs_hidden() -> Iterator[None]:
    """Lets only McuWarning through, once the block ends.

    One thread at a time: warning filters belong to the process, as do torch.export's patches.
    """
    with _LOCK, nullcontext() if is_verbose() else _silenced():
        yield


@contextmanager
def _silenced() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", McuWarning)
            yield
    finally:
        logging.disable(disabled)
        for warning in caught:
            if issubclass(warning.category, McuWarning):
                warn(str(warning.message))
