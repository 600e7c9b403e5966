"""The file in which a task leaves its result. Its keeper moves the content, with secrets masked, into the record."""

from __future__ import annotations

import json
import os
import stat

from .mask import Masker
from .records import remove

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json

VARIABLE = "FLEETCTL_RESULT"
MAX_BYTES = 64 << 10


def take(path: str, secrets: list[str]) -> Json:
    """Read and remove the file. Return the record's `result`, as JSON text, or its `result_note`, or nothing."""
    if not os.path.exists(path):
        return {}
    try:
        data = _read(path)
        if not data.strip():
            raise ValueError("it is empty")
        result = json.loads(data)
        if not isinstance(result, dict):
            raise ValueError('it is not a JSON object, such as {"loss": 0.1}')
        return {"result": json.dumps(_masked(result, secrets) if secrets else result, separators=(",", ":"))}
    except json.JSONDecodeError as error:
        why = f"it is not valid JSON ({error.msg}: line {error.lineno}, column {error.colno})"
    except UnicodeError:
        why = "it is not UTF-8 text"
    except RecursionError:
        why = "it is nested too deeply"
    except ValueError as error:
        why = str(error)[:200]
    except OSError as error:
        why = f"it cannot be read ({error.strerror})"
    finally:
        remove(path)
    return {"result_note": f"Its ${VARIABLE} is left out, because {why}."}


def _read(path: str) -> bytes:
    # Without O_NONBLOCK, opening a pipe would wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise ValueError("it is not a plain file")
        data = os.read(descriptor, MAX_BYTES + 1)
    finally:
        os.close(descriptor)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 10} KiB")
    return data


def _masked(value: object, secrets: list[str]) -> object:
    masker = Masker(secrets)

    def mask(item: object) -> object:
        if isinstance(item, dict):
            return {mask(key): mask(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [mask(inner) for inner in item]
        text = str(item).encode(errors="replace")
        masked = masker.feed(text, final=True)
        return item if masked == text else masked.decode(errors="replace")

    return mask(value)
