"""Which sequences have finished. The host decides that while the GPU runs the next step."""

from typing import Any

import torch
from torch import Tensor


class Stopping:
    """The length and the end tokens are checked on the host, which saves a dozen kernels a step."""

    def __init__(self, criteria: Any, pad: Tensor | None, ids: Tensor) -> None:
        from transformers import EosTokenCriteria, MaxLengthCriteria

        self._lengths = [each for each in criteria if type(each) is MaxLengthCriteria]
        ends = [each for each in criteria if type(each) is EosTokenCriteria]
        self._ends = {token for each in ends for token in each.eos_token_id.flatten().tolist()}
        self.others = type(criteria)(each for each in criteria if each not in (*self._lengths, *ends))
        self.max_length: int = min((each.max_length for each in self._lengths), default=0)
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = pad.to(ids.device) if pads and pad is not None else None

        self._running = list(range(len(ids)))
        self._finished = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
        self._tokens, self._verdicts = (
            torch.zeros(len(ids), dtype=dtype, device="cpu", pin_memory=ids.is_cuda)
            for dtype in (torch.long, torch.bool)
        )
        self._event = torch.cuda.Event() if ids.is_cuda else None
        self._stream = torch.cuda.current_stream(ids.device) if ids.is_cuda else None

    def padded(self, tokens: Tensor) -> Tensor:
        if self._pad is None or len(self._running) == len(self._finished):
            return tokens
        return torch.where(self._finished, self._pad, tokens)

    def send(self, ids: Tensor, tokens: Tensor, scores: Any) -> None:
        """`ids` end with the new `tokens`."""
        if self.others:
            self._verdicts.copy_(self.others(ids, scores), non_blocking=True)
        self._tokens.copy_(tokens, non_blocking=True)
        if self._event is not None:
            self._event.record(self._stream)

    def receive(self, ids: Tensor, streamer: Any) -> bool:
        """Whether all have finished. It waits only for the work that was enqueued before `send`."""
        for each in self._lengths:
            if ids.shape[1] > (each.max_position_embeddings or self.max_length):
                each(ids, None)  # For its warning.
        if self._event is not None:
            self._event.synchronize()
        if streamer is not None:
            streamer.put(self._tokens.clone())
        tokens, verdicts = self._tokens.tolist(), self._verdicts.tolist()
        for row in [row for row in self._running if verdicts[row] or tokens[row] in self._ends]:
            self._running.remove(row)
            self._finished[row].fill_(True)
        return not self._running or ids.shape[1] >= self.max_length
