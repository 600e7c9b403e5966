"""A sequence that makes each item when it is read, so that a million rows or tasks are never in memory at once."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class LazySequence(Sequence[T]):
    def __init__(self, length: int, item_at: Callable[[int], T]) -> None:
        self._length = length
        self._item_at = item_at

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._length)[index]
        return [self._item_at(number) for number in chosen] if isinstance(chosen, range) else self._item_at(chosen)

    def __iter__(self) -> Iterator[T]:
        return map(self._item_at, range(self._length))


def batches(items: Iterable[T], size: int = 5000) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch
