"""Captures a pass's launches, so that they can be replayed without its Python."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

import torch

from baton.shared.ops.triton.launch import Launch, Launcher

Replay = Callable[[], None]
_capturing = threading.Lock()


class Graphs:
    """The captures of one program. They share their memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def capture(self, work: Callable[[Launcher], None]) -> Replay:
        """Records the launches of `work` without running them. Under the interpreter, a list
        stands in for the graph."""
        if self._pool is None:
            launches: list[Launch] = []
            work(Launcher(self._device, launches.append))
            return lambda: _run_all(launches)
        graph = torch.cuda.CUDAGraph()
        # Other threads go on moving KV meanwhile.
        with _undisturbed(), torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            work(Launcher(self._device))
        return graph.replay


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Torch allows one capture at a time in a process, which may have several engines. And the
    collector could free an old graph on this thread, which would break the capture."""
    with _capturing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def _run_all(launches: list[Launch]) -> None:
    for launch in launches:
        launch.run()
