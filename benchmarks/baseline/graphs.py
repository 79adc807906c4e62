"""Captures an entire step, including optimizers and random sampling, as one CUDA graph."""

import gc
import warnings
from collections.abc import Callable

import torch


class GraphedStep[Result]:
    """Runs `step` exactly once per call: eagerly the first time, and as a CUDA graph from the second.

    `step` must read its inputs from tensors at fixed addresses. Each call overwrites the previous call's results.
    Steps that share parameters must share `stream`, a non-default stream, because autograd records it.
    """

    def __init__(self, step: Callable[[], Result], stream: torch.cuda.Stream) -> None:
        self._step, self._stream = step, stream
        self._is_warmed_up = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Result:
        if not self._is_warmed_up:
            return self._warm_up()
        if self._graph is None:
            # Garbage-collecting an older graph during a capture would invalidate the capture.
            gc.collect()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._result = self._step()
            self._graph = graph
        self._graph.replay()
        return self._result

    def _warm_up(self) -> Result:
        """Runs `step` eagerly, as compilation, cuDNN autotuning and Adam's state allocation cannot be captured."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*capturable=True")
            result = self._step()
        torch.cuda.synchronize()
        self._is_warmed_up = True
        return result
