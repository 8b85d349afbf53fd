"""A stand-in for the C API on host memory, so that all of the Python layer runs without a GPU."""

import ctypes
import math
import struct
from collections import Counter
from types import SimpleNamespace

import torch
from checks import plain_activation, plain_attention
from torch import Tensor

from tilehound._native import Attention, Call

UNTUNED, OPERANDS = 1, 3  # TILEHOUND_MISS_...
TYPES = {1: torch.float16, 2: torch.bfloat16, 3: torch.float32, 5: torch.float8_e4m3fn, 6: torch.float8_e5m2}


def _view(dtype_code: int, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    dtype = TYPES[dtype_code]
    memory = (ctypes.c_uint8 * (span * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def _matrices(
    call: Call, address: int, rows: int, columns: int, by_rows: bool, ld: int, stride: int
) -> Tensor:
    lines, length = (rows, columns) if by_rows else (columns, rows)
    assert lines == 1 or ld >= length, "the C API refuses a leading dimension that does not hold a line"
    return _view(
        call.dtype, address, (call.batch, rows, columns), (stride, ld, 1) if by_rows else (stride, 1, ld)
    )


def evaluate(call: Call, a: int, b: int, c: int, bias: int, d: int) -> None:
    """What tilehound.h says that a call computes, from its fields and addresses alone."""
    layout = ("tn", "nn", "nt", "tt")[call.layout]
    left = _matrices(call, a, call.m, call.k, layout in ("tn", "nn"), call.lda, call.stride_a)
    right = _matrices(call, b, call.k, call.n, layout in ("nn", "nt"), call.ldb, call.stride_b)
    result = call.alpha * (left.double() @ right.double())
    if call.beta != 0:
        result += call.beta * _matrices(call, c, call.m, call.n, True, call.ldc, call.stride_c).double()
    if bias:
        result += _view(call.dtype, bias, (call.n,), (1,)).double()
    _matrices(call, d, call.m, call.n, True, call.ldd, call.stride_d).copy_(result)


def evaluate_fused(call: Call, addresses: list[int]) -> None:
    """The same for a call with an epilogue of steps, scales or groups, from the bytes of its struct."""
    a, b, c, bias, d, a_scales, b_scales, group_ends = addresses
    fields = struct.unpack("N4i3q6q2f2qq5qPNPPP2i4q4qPq", bytes(call))
    a_type, b_type, d_type, layout = fields[1:5]
    epilogue, scaling, stride_bias = fields[26], fields[29], fields[40]
    a_strides, b_strides = fields[32:35], fields[36:39]
    steps = ctypes.string_at(epilogue).decode().split("+")
    assert ("bias" in steps, "residual" in steps) == (bias != 0, call.beta != 0)
    assert bool(scaling) == (a_type > 4) and (group_ends or call.batch == 1)
    assert not scaling or (layout == 0 and (a | b | call.lda | call.ldb | call.k) % 16 == 0)
    assert not group_ends or layout < 2

    def scales(address: int, strides: tuple[int, ...], group: int, lines: int, width: int) -> Tensor | float:
        """One for each element of lines x K."""
        if not scaling:
            return 1.0
        line = torch.arange(lines).unsqueeze(1) // (width if scaling == 3 else 1) * (scaling > 1)
        block = torch.arange(call.k) // 128 * (scaling == 3)
        places = line * strides[0] + block * strides[1] + group * strides[2]
        return _view(3, address, (int(places.max()) + 1,), (1,))[places].double()

    left = _view(a_type, a, (call.m, call.k), (call.lda, 1) if layout < 2 else (1, call.lda)).double()
    left *= scales(a_scales, a_strides, 0, call.m, 1)
    weight_strides = (call.stride_b, *((call.ldb, 1) if layout in (0, 3) else (1, call.ldb)))
    weights = _view(b_type, b, (call.batch, call.n, call.k), weight_strides).double()
    ends = (ctypes.c_int32 * call.batch).from_address(group_ends)[:] if group_ends else [call.m]
    output, start = _view(d_type, d, (call.m, call.ldd), (call.ldd, 1)).fill_(math.nan), 0
    for group, end in enumerate(ends):
        rows = slice(start, start := max(start, min(end, call.m)))
        result = left[rows] @ (weights[group] * scales(b_scales, b_strides, group, call.n, 128)).T
        for step in steps:
            if step == "bias":
                result += _view(d_type, bias, (call.batch, call.n), (stride_bias, 1))[group].double()
            elif step == "residual":
                result += _view(d_type, c, output.shape, (call.ldc, 1)).double()
            elif step != "none":
                result = plain_activation(result, step)
        output[rows] = result


def evaluate_attention(call: Attention) -> None:
    """What attention.h says that a call computes, from the bytes of its struct alone."""
    fields = struct.unpack_from("Nii5q16qfiii4q", bytes(call))
    _, dtype, size, batch, heads, kv_heads, queries, keys = fields[:8]
    q, k, v, o = (fields[at : at + 4] for at in range(8, 24, 4))
    scale, causal, bottom_right, window, query_starts, key_starts, total_queries, total_keys = fields[24:]
    assert size % 8 == 0 and size <= 256 and keys > 0 and 0 <= scale < math.inf

    def sequence(tensor: tuple[int, ...], index: int, is_cache: bool) -> Tensor:
        address, batch_stride, *strides = tensor
        assert address % 16 == 0 and all(stride % 8 == 0 for stride in (batch_stride, *strides))
        offset, length = index * batch_stride, keys if is_cache else queries
        if starts := key_starts if is_cache else query_starts:
            first, end = (ctypes.c_int32 * 2).from_address(starts + 4 * index)
            assert end - first <= length and end <= (total_keys if is_cache else total_queries)
            offset, length = first * strides[1], end - first
        shape = (kv_heads if is_cache else heads, length, size)
        return _view(dtype, address + 2 * offset, shape, (*strides, 1)) if length else torch.empty(shape)

    for index in range(batch):
        inputs = (
            sequence(q, index, False).double(),
            sequence(k, index, True).double(),
            sequence(v, index, True).double(),
        )
        result = plain_attention(*inputs, causal, bottom_right, window, scale or None)
        sequence(o, index, False).copy_(result)


class SimulatedGpu:
    SCRATCH_BYTES = 4096

    def __init__(self) -> None:
        self.speedups: dict[tuple[int, int, int], float] = {}  # The winners, by M, N and K.
        self.launches: list[tuple[Call, tuple[int, ...]]] = []
        self.attentions = 0

    def winner(self, call: Call, *addresses: int) -> SimpleNamespace:
        speedup = self.speedups.get((call.m, call.n, call.k))
        miss = UNTUNED if speedup is None else OPERANDS if any(each % 16 for each in addresses) else 0
        return SimpleNamespace(miss=miss, speedup=speedup or 0, noise=0.01)

    def prepare(self, call: Call, *addresses: int) -> int:
        return self.SCRATCH_BYTES if call.m % 2 == 0 else 0

    def launch(self, call: Call, *arguments: int) -> None:
        a, b, c, bias, d, scratch, scratch_bytes, _ = arguments
        assert scratch_bytes == self.prepare(call) and scratch % 16 == 0
        ctypes.memset(scratch, 0xFF, scratch_bytes)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            evaluate(call, a, b, c, bias, d)
        self.launches.append((call, (a, b, c, bias, d)))

    def launch_fused(
        self, call: Call, addresses: list[int], scratch: int, scratch_bytes: int, _: int
    ) -> None:
        assert scratch_bytes == self.prepare(call) and scratch % 16 == 0
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            evaluate_fused(call, addresses)
        self.launches.append((call, tuple(addresses[:5])))

    def prepare_attention(self, call: Attention) -> int:
        return self.SCRATCH_BYTES

    def attend(self, call: Attention, scratch: int, scratch_bytes: int, stream: int) -> None:
        assert scratch_bytes == self.SCRATCH_BYTES and scratch % 16 == 0
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            evaluate_attention(call)
        self.attentions += 1

    def stats(self) -> dict[str, int]:
        return Counter(first_choice=self.attentions) + Counter(
            "first_choice" if self.winner(call, *addresses).miss else "winner"
            for call, addresses in self.launches
        )

    def take_warnings(self) -> list[str]:
        return []
