"""Background work with an owner, so that none of it outlives the proxy."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Tasks:
    """Unlike a task group's, these tasks fail and are cancelled one by one."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        # `Task.cancelling` cannot tell this: it also counts a timeout that the task will survive.
        self._cancelled: WeakSet[asyncio.Task[Any]] = WeakSet()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def cancel(self, task: asyncio.Task[Any]) -> None:
        """At most once, since a second cancel would interrupt the task's clean-up."""
        if task not in self._cancelled:
            self._cancelled.add(task)
            task.cancel()

    async def close(self) -> None:
        # A task may spawn another as it unwinds.
        while running := [task for task in self._running if not task.done()]:
            for task in running:
                self.cancel(task)
            await asyncio.wait(running)


class Rounds(Generic[K, T]):
    """Runs a job for one subject at a time, once for all who asked since its last run began.

    So a caller's result never describes a moment before it asked.
    """

    def __init__(self, job: Callable[[K], Awaitable[T]], tasks: Tasks) -> None:
        self._job = job
        self._tasks = tasks
        self._running: dict[K, asyncio.Task[T]] = {}
        self._next: dict[K, asyncio.Task[T]] = {}

    async def run(self, subject: K) -> T:
        if subject not in self._next:
            self._next[subject] = self._tasks.spawn(self._round(subject))
        return await asyncio.shield(self._next[subject])

    async def _round(self, subject: K) -> T:
        if earlier := self._running.get(subject):
            await asyncio.wait([earlier])
        self._running[subject] = self._next.pop(subject)
        try:
            return await self._job(subject)
        finally:
            del self._running[subject]


async def together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The results of jobs run at once. The first to fail ends them all, and its error is raised."""
    tasks = Tasks()
    try:
        return await asyncio.gather(*map(tasks.spawn, jobs))
    finally:
        await tasks.close()
