"""Times kernels as the referee's `mixed` mode does: in a graph, on cold operands, after an ordinary
kernel."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import torch

Work = Callable[[], object]

_COLD_BYTES = 256 << 20  # Several times any L2.


def cold_sets(bytes_of_one: float) -> int:
    """How many sets of operands must take turns for none to be found in L2."""
    return min(max(2, round(_COLD_BYTES / bytes_of_one)), 64)


class Timer:
    def __init__(self, calls: Sequence[Work], captured: bool = True) -> None:
        """Work that waits for the GPU cannot be `captured`."""
        self.calls, self.graph = calls, torch.cuda.CUDAGraph()
        self.counter = torch.zeros(1, device="cuda").add_(1)
        self.run = self.graph.replay if captured else self._call_all
        if captured:
            with torch.cuda.stream(torch.cuda.Stream()):
                # torch.cuda.graph would also empty the allocator's cache, which is slow.
                self.graph.capture_begin()
                self._call_all()
                self.graph.capture_end()

    def _call_all(self) -> None:
        for call in self.calls:
            self.counter.add_(1)
            call()

    def microseconds(self) -> float:
        """Of one call, with the ordinary kernel before it."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.run()  # Untimed: the host gets ahead, and the clocks settle to this work.
        start.record()
        self.run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / len(self.calls)


def take_turns(
    contestants: Mapping[str, Sequence[Work]], rounds: int, captured: bool = True
) -> dict[str, list[float]]:
    """Microseconds a call, without the ordinary kernel's time. Every other round goes in reverse."""
    timers = {name: Timer(calls, captured) for name, calls in contestants.items()}
    idle = Timer([lambda: None] * 100).microseconds()
    times: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds):
        for name in list(timers)[:: -1 if turn % 2 else 1]:
            times[name].append(timers[name].microseconds() - idle)
    return times


def compare(
    contestants: Mapping[str, Sequence[Work]], rounds: int = 7, captured: bool = True
) -> dict[str, float]:
    """Each one's median."""
    return {name: statistics.median(each) for name, each in take_turns(contestants, rounds, captured).items()}
