"""A worker's name is its host's name followed by the first letters that are free, such as `gpu1a`."""

import itertools
import re
import string
from collections.abc import Container, Iterator


def stem(host: str) -> str:
    return host if host[-1].isdigit() else host + "-"


def free_names(host: str, taken: Container[str]) -> Iterator[str]:
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            if (name := stem(host) + "".join(letters)) not in taken:
                yield name


def is_lettered(name: str, host: str) -> bool:
    """Whether the name has the form that `free_names` gives on this host."""
    return re.fullmatch(re.escape(stem(host)) + "[a-z]{1,3}", name) is not None


def name_order(name: str) -> tuple[int, str]:
    """A sort key that gives the order a, b, ... z, aa, ab."""
    return len(name), name
