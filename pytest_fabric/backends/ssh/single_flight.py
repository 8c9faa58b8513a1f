"""A cache that computes each value once, however many threads request it concurrently."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future

from pytest_fabric.rpc.transport import UnreachableError


class SingleFlightCache[Value]:
    """Caches the value of each key, or the exception that computing it raised."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._futures: dict[Hashable, Future[Value]] = {}

    def get(self, key: Hashable, compute_value: Callable[[], Value]) -> Value:
        new_future: Future[Value] = Future()
        with self._lock:
            future = self._futures.setdefault(key, new_future)
        if future is new_future:
            try:
                new_future.set_result(compute_value())
            except BaseException as error:
                new_future.set_exception(error)
        cached_error = future.exception()
        if isinstance(cached_error, UnreachableError):
            raise UnreachableError(
                cached_error.reason,
                cached_error.next_step,
                is_node_fault=cached_error.is_node_fault,
            )
        return future.result()
