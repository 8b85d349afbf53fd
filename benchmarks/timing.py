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
    def __init__(self, calls: Sequence[Work]) -> None:
        self.calls, self.graph = calls, torch.cuda.CUDAGraph()
        self.counter = torch.zeros(1, device="cuda").add_(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            # torch.cuda.graph would also empty the allocator's cache, which is slow.
            self.graph.capture_begin()
            for call in calls:
                self.counter.add_(1)
                call()
            self.graph.capture_end()

    def microseconds(self) -> float:
        """Of one call, with the ordinary kernel before it."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.graph.replay()  # Untimed: the host gets ahead, and the clocks settle to this work.
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / len(self.calls)


def compare(contestants: Mapping[str, Sequence[Work]], rounds: int = 7) -> dict[str, float]:
    """Each one's median in alternating rounds, in microseconds a call, without the ordinary kernel's time."""
    timers = {name: Timer(calls) for name, calls in contestants.items()}
    idle = Timer([lambda: None] * 100).microseconds()
    times = [[timer.microseconds() for timer in timers.values()] for _ in range(rounds)]
    return {name: statistics.median(each) - idle for name, *each in zip(timers, *times, strict=True)}
