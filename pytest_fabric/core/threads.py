"""Runs jobs in daemon threads, so that Ctrl-C does not wait for them."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress

from pytest_fabric.core.internal_errors import capture_errors, log_internal_error
from pytest_fabric.core.requests import Response

MAX_THREADS = 4096  # The default for one call. A shared limit would deadlock nested calls.


def iterate_completed[Item](
    job: Callable[[Item], Response],
    items: Sequence[Item],
    on_progress: Callable[[Sequence[Item], float], None] | None = None,
    *,
    max_threads: int = MAX_THREADS,
) -> Iterator[tuple[Item, Response]]:
    """Run `job` for each item, and yield each item with its response as it completes.

    At most `max_threads` jobs run at a time; the others start in order as threads become free.
    Jobs that wait for each other therefore need a `max_threads` of at least their number.
    `on_progress` is called every second with the pending items and the elapsed seconds.
    If jobs raise, the first exception is raised after all jobs have finished.
    """
    queued: queue.SimpleQueue[int] = queue.SimpleQueue()
    completed: queue.SimpleQueue[tuple[int, Response | BaseException]] = queue.SimpleQueue()
    errors: list[BaseException] = []

    def run_job(index: int) -> Response | BaseException:
        try:
            return job(items[index])
        except BaseException as error:
            return error

    def run_queued_jobs() -> None:
        with suppress(queue.Empty):
            while True:
                index = queued.get_nowait()
                completed.put((index, run_job(index)))

    pending, start, reported_seconds = dict(enumerate(items)), time.monotonic(), 0
    for index in pending:
        queued.put(index)
    for _ in range(min(len(items), max_threads)):
        threading.Thread(target=run_queued_jobs, daemon=True).start()
    while pending:
        try:
            index, response = completed.get(timeout=1)
        except queue.Empty:
            pass
        else:
            item = pending.pop(index)
            if isinstance(response, BaseException):
                errors.append(response)
            else:
                yield item, response
        elapsed_seconds = int(time.monotonic() - start)
        if on_progress and pending and elapsed_seconds > reported_seconds:
            reported_seconds = elapsed_seconds
            on_progress(list(pending.values()), elapsed_seconds)
    if errors:
        for error in errors[1:]:
            log_internal_error(error)
        raise errors[0]


def map_concurrently[Item](
    job: Callable[[Item], Response], items: Sequence[Item], *, max_threads: int = MAX_THREADS
) -> list[Response]:
    """Run the jobs as `iterate_completed` does, and return the responses in input order."""
    responses = dict(iterate_completed(job, items, max_threads=max_threads))
    return [responses[item] for item in items]


def run_groups[Item](job: Callable[[Item], Response], groups: Sequence[Item]) -> list[Response]:
    """Run `job` for all `groups` simultaneously; an exception fails only its own group."""
    return map_concurrently(capture_errors(job), groups, max_threads=len(groups))


def start_thread(
    job: Callable[[], object], on_error: Callable[[Exception], object]
) -> threading.Thread:
    """Run `job` in a daemon thread. `on_error` must forward the exception to any waiter."""

    def run_job() -> None:
        try:
            job()
        except Exception as error:
            on_error(error)

    thread = threading.Thread(target=run_job, daemon=True)
    thread.start()
    return thread


def call_with_timeout[Result](timeout_seconds: float, function: Callable[[], Result]) -> Result:
    """Run `function` in a daemon thread; raise TimeoutError after `timeout_seconds`.

    The thread is not cancelled.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], timeout_seconds).done:
        raise TimeoutError
    return outcome.result()
