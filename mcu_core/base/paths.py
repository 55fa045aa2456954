"""Paths that users give."""

import errno
import os
from pathlib import Path

from mcu_core.base.errors import McuError


def given_path(location: str | os.PathLike[str], error: type[McuError]) -> Path:
    """Refuses a name that is too long to exist, on which `Path.exists` itself would raise."""
    path = Path(location)
    try:
        path.exists()
    except OSError as refusal:
        fix = "Use a shorter one." if refusal.errno == errno.ENAMETOOLONG else "Check the path."
        raise error(f"Cannot use {path}: {refusal.strerror}. {fix}") from None
    return path
