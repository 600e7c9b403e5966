"""Obeying a server's `Retry-After`. A long wait is kept in the cache folder, so that later commands obey it too."""

import contextlib
import hashlib
import os
import re
import time
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError

_LONGEST_PAUSE_S = 86400.0


def retry_after_s(header: str) -> float | None:
    """The header holds seconds or a date. None if it is neither."""
    from email.utils import parsedate_to_datetime

    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", header):
        return float(header)
    try:
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _pause_file(account: str) -> Path:
    return files.cache_folder() / "rate-limits" / hashlib.sha256(os.fsencode(account)).hexdigest()[:8]


def pause(account: str, wait_s: float) -> None:
    """Remember that this account is to be left alone for a while. Only a short hash of `account` is stored."""
    with contextlib.suppress(FleetError):
        files.write_private(_pause_file(account), str(time.time() + min(wait_s, _LONGEST_PAUSE_S)))


def paused_s(account: str) -> float:
    """How much longer the account is to be left alone."""
    try:
        left_s = float(_pause_file(account).read_bytes()) - time.time()
    except (OSError, ValueError):
        return 0
    # A longer pause means that the clock has been set back.
    return left_s if 0 < left_s <= _LONGEST_PAUSE_S else 0
