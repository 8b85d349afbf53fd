"""For `judge`: the referee's three timing modes, for callables."""

import random
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from ._trials import Kernel, Trial

_ROUNDS = {"mixed": 15, "offline": 15, "server": 41}
_MOST_CALLS = 32
_SAMPLE_US = 600
_MEAN_GAP_SECONDS = 0.005
_SPACER_ELEMENTS = 1 << 15


class Times(NamedTuple):
    us: float
    noise: float  # The relative difference between two timings of the callable.
    baseline_us: float


class _Lane:
    """One contender's calls, each on its own operands."""

    def __init__(self, fn: Kernel, sets: list[list[Tensor]], before: Callable[[], object]) -> None:
        self.fn, self.sets, self.before = fn, sets, before
        self.results: list[Tensor] = []
        self.graph: torch.cuda.CUDAGraph | None = None
        self.samples: list[float] = []
        self.run()  # Compiles, autotunes and loads, which a capture forbids.

    def run(self) -> None:
        if self.graph is not None:
            self.graph.replay()
            return
        self.results = []
        for operands in self.sets:
            self.before()
            self.results.append(self.fn(*operands))

    def capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.run()
        self.graph = graph
        self.run()


class Race:
    def __init__(self, fn: Kernel, trial: Trial, mode: str) -> None:
        self._trial, self._mode = trial, mode
        self._random = random.Random(0)
        cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        self._flush = torch.zeros(2 * cache_bytes // 4, device="cuda")
        spacer = torch.zeros(_SPACER_ELEMENTS, device="cuda")

        # The number of calls depends on the baseline alone, so it is the same for any callable.
        self._sets = [trial.normal_operands()]
        if mode != "server":
            probe = _Lane(trial.baseline, self._sets, lambda: None)
            probe.capture()
            calls = min(_MOST_CALLS, int(_SAMPLE_US / min(self._sample(probe) for _ in range(3))))
            self._sets += [trial.normal_operands() for _ in range(calls - 1)]

        before: Callable[[], object] = (lambda: spacer.add_(1)) if mode == "mixed" else lambda: None
        self._lanes = [_Lane(each, self._sets, before) for each in (fn, fn, trial.baseline)]
        if mode == "mixed":
            self._lanes.append(_Lane(lambda *_: spacer, self._sets, before))
        if mode != "server":
            for lane in self._lanes:
                lane.capture()

    def _sample(self, lane: _Lane) -> float:
        """In microseconds a call."""
        if lane.graph is None:
            self._flush.sum()
            torch.cuda.synchronize()
            time.sleep(_MEAN_GAP_SECONDS * self._random.uniform(0.5, 1.5))
            begun = time.perf_counter()
            lane.run()
            torch.cuda.synchronize()
            return 1e6 * (time.perf_counter() - begun)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The GPU is still busy with these when the graph is queued, so the host's time is not counted.
        torch.cuda._sleep(1_000_000)
        self._flush.sum()
        start.record()
        lane.run()
        end.record()
        end.synchronize()
        return 1e3 * float(start.elapsed_time(end)) / len(lane.sets)

    def times(self) -> Times:
        for _ in range(_ROUNDS[self._mode]):
            for lane in self._random.sample(self._lanes, len(self._lanes)):
                lane.samples.append(self._sample(lane))
        first, second, baseline, *spacers = (lane.samples for lane in self._lanes)
        deducted = median(spacers[0]) if spacers else 0.0
        us = median(first + second) - deducted
        return Times(us, abs(median(first) - median(second)) / us, median(baseline) - deducted)

    def check_afterwards(self) -> str:
        """Repeats exactly what was timed, with new values at the same addresses. Empty if that is right."""
        lane = self._lanes[0]
        for operands in self._sets:
            for operand in operands:
                operand.normal_()
        lane.run()
        for result, operands in zip(lane.results, self._sets, strict=True):
            if not (error := self._trial.error(result, operands)) <= 1:
                return f"on new values at the same addresses: {error:.3g} times the bound"
        return ""
