"""A board's tasks by number. A new job's tasks are made only when they are needed, which a dry run seldom does."""

from collections.abc import Iterator, Mapping, Sequence

from fleetctl.inventory.rows import Row
from fleetctl.store.tasks import TaskEntry


class TaskTable(Mapping[int, TaskEntry]):
    def __init__(self, made: dict[int, TaskEntry], new_rows: Sequence[Row] = ()) -> None:
        """The task of each of `new_rows` has the row's index as its number, and is waiting until it is changed."""
        self.made = made
        self.new_rows = new_rows
        self._new = range(len(new_rows))

    def __getitem__(self, number: int) -> TaskEntry:
        task = self.made[number] = self.peek(number)
        return task

    def peek(self, number: int) -> TaskEntry:
        """A task to read. It may not be kept, so a change to it may be lost."""
        if number in self.made or number not in self._new:
            return self.made[number]
        return TaskEntry(number=number, values=self.new_rows[number])

    def __contains__(self, number: object) -> bool:
        return number in self.made or number in self._new

    def __iter__(self) -> Iterator[int]:
        yield from self._new
        yield from [number for number in self.made if number not in self._new]

    def __len__(self) -> int:
        return len(self._new) + sum(number not in self._new for number in self.made)
