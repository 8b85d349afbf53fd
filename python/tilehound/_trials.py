"""For `judge`: each operation's operands, reference and checks, as docs/referee.md describes them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

Kernel: TypeAlias = Callable[..., Tensor]

_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
_GUARD = 2048  # Elements on each side of an operand.
_CANCELLING = 512.0  # Its square is beyond f16, and absorbs a small sum in bf16.
_REFERENCE_ELEMENTS = 1 << 26  # At once, in FP64.


def _guarded(values: Tensor) -> tuple[Tensor, Tensor]:
    """A copy with the same strides between two bands of NaN, and the memory that holds all three."""
    memory = values.new_full((values.numel() + 2 * _GUARD,), math.nan)
    return memory.as_strided(values.shape, values.stride(), _GUARD).copy_(values), memory


@dataclass(frozen=True)
class Trial(ABC):
    tokens: int
    dtype: torch.dtype
    device: str

    @abstractmethod
    def normal_operands(self) -> list[Tensor]: ...

    @abstractmethod
    def baseline(self, *operands: Tensor) -> Tensor: ...

    @abstractmethod
    def result_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def error(self, result: Tensor, operands: Sequence[Tensor]) -> float:
        """On normal operands, as a share of the bound. NaN if the result has one."""

    def exact_cases(self) -> Iterator[tuple[str, list[Tensor], Tensor]]:
        """Operands that have only one right result, by name and with that result."""
        return iter(())

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def _call(self, fn: Kernel, values: Sequence[Tensor]) -> Tensor | str:
        """The result, or what was wrong with the call."""
        operands, memories = zip(*map(_guarded, values), strict=True)
        before = [memory.clone() for memory in memories]
        # The allocator gives this block to the next tensor of its size, which is likely the result.
        torch.full(self.result_shape(), math.nan, device=self.device, dtype=self.dtype)
        result = fn(*operands)
        if not isinstance(result, Tensor) or (result.shape, result.dtype) != (
            self.result_shape(),
            self.dtype,
        ):
            got = (
                f"{tuple(result.shape)} {result.dtype}"
                if isinstance(result, Tensor)
                else type(result).__name__
            )
            return f"it returned {got}; expected a tensor of {self.result_shape()} {self.dtype}"
        for old, new in zip(before, memories, strict=True):
            if not torch.equal(old.view(torch.uint8), new.view(torch.uint8)):
                return "it wrote into an input, or just outside one"
        return result

    def _check_this_size(self, fn: Kernel) -> tuple[str, float]:
        for name, operands, expected in self.exact_cases():
            result = self._call(fn, operands)
            if isinstance(result, str):
                return result, math.inf
            if differing := int((result != expected).sum()):
                return f"on {name}: {differing} of {result.numel()} elements differ", math.inf
        operands = self.normal_operands()
        result = self._call(fn, operands)
        if isinstance(result, str):
            return result, math.inf
        error = self.error(result, operands)
        return "" if error <= 1 else f"on random inputs against FP64: {error:.3g} times the bound", error

    def check(self, fn: Kernel) -> tuple[str, float]:
        """What is wrong, or nothing; and the error on normal operands."""
        fault, error = self._check_this_size(fn)
        other = self.tokens * 3 // 4 | 1
        if (
            not fault
            and other < self.tokens
            and (fault := replace(self, tokens=other)._check_this_size(fn)[0])
        ):
            fault = f"with {other} tokens: {fault}"
        return fault, error


@dataclass(frozen=True)
class Gemm(Trial):
    n: int
    k: int
    batch: tuple[int, ...]  # Empty for a single matrix.
    layout: str
    bias: bool

    def _operands(self, make: Callable[..., Tensor]) -> list[Tensor]:
        m, n, k = self.tokens, self.n, self.k
        a = make(*self.batch, m, k) if self.layout[1] == "n" else make(*self.batch, k, m).mT
        b = make(*self.batch, n, k).mT if self.layout[0] == "t" else make(*self.batch, k, n)
        return [a, b, make(n)] if self.bias else [a, b]

    def _integers(self, *shape: int) -> Tensor:
        return (torch.randint(-2, 2, shape, device=self.device, dtype=torch.int8) * 2 + 1).to(self.dtype)

    def _reference(self, operands: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The sums and the bias in FP64, some rows at a time."""
        a, b, *bias = operands
        wide = b.double()
        rows = max(1, _REFERENCE_ELEMENTS // (math.prod(self.batch) * max(self.n, self.k)))
        for part in a.split(rows, dim=-2):
            yield part.double() @ wide, bias[0].double() if bias else wide.new_zeros(())

    def normal_operands(self) -> list[Tensor]:
        return self._operands(self._normal)

    def baseline(self, *operands: Tensor) -> Tensor:
        a, b, *bias = operands
        if not bias:
            return a @ b
        return torch.baddbmm(bias[0], a, b) if self.batch else torch.addmm(bias[0], a, b)

    def result_shape(self) -> tuple[int, ...]:
        return (*self.batch, self.tokens, self.n)

    def exact_cases(self) -> Iterator[tuple[str, list[Tensor], Tensor]]:
        for name in ("small integers", "sums that cancel, which need fp32")[: 1 + (self.k > 2)]:
            operands = self._operands(self._integers)
            if name != "small integers":
                a, b = operands[:2]
                a[..., 0] = a[..., -1] = b[..., 0, :] = _CANCELLING
                b[..., -1, :] = -_CANCELLING
            parts = [(sums + bias).to(self.dtype) for sums, bias in self._reference(operands)]
            yield name, operands, torch.cat(parts, dim=-2)

    def error(self, result: Tensor, operands: Sequence[Tensor]) -> float:
        number = torch.finfo(self.dtype)
        worst, row = [], 0
        for sums, bias in self._reference(operands):
            slack = 2**-24 * math.sqrt(self.k) * (256 + self.k / 2) + 2**-22 * (sums.abs() + bias.abs())
            bound = slack + number.eps / 2 * ((sums + bias).abs() + slack + number.smallest_normal)
            own = result[..., row : row + sums.shape[-2], :]
            worst.append(((own - sums - bias).abs() / bound).max())
            row += sums.shape[-2]
        return float(torch.stack(worst).max())


@dataclass(frozen=True)
class Attention(Trial):
    batch: int
    heads: int
    kv_heads: int
    keys_beyond_queries: int  # Another token count keeps a square problem square.
    head_size: int
    causal: bool

    def _plain(self, q: Tensor, k: Tensor, v: Tensor, first_row: int) -> Tensor:
        scores = q @ k.mT * self.head_size**-0.5
        if self.causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(first_row + 1), -math.inf)
        return torch.softmax(scores, -1) @ v

    def normal_operands(self) -> list[Tensor]:
        keys = max(1, self.tokens + self.keys_beyond_queries)
        k, v = (self._normal(self.batch, self.kv_heads, keys, self.head_size) for _ in "kv")
        return [self._normal(*self.result_shape()), k, v]

    def baseline(self, *operands: Tensor) -> Tensor:
        q, k, v = operands
        grouped = self.heads != self.kv_heads
        return functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal, enable_gqa=grouped)

    def result_shape(self) -> tuple[int, ...]:
        return (self.batch, self.heads, self.tokens, self.head_size)

    def error(self, result: Tensor, operands: Sequence[Tensor]) -> float:
        """The bound is twice the error of the plain formula in the same type."""
        q, k, v = operands
        group = self.heads // self.kv_heads
        rows = max(1, _REFERENCE_ELEMENTS // (self.batch * group * k.shape[2]))
        own, plain = [], []
        for head in range(self.kv_heads):
            keys, values = k[:, head, None], v[:, head, None]
            for row in range(0, self.tokens, rows):
                part = (slice(None), slice(head * group, (head + 1) * group), slice(row, row + rows))
                exact = self._plain(q[part].double(), keys.double(), values.double(), row)
                own.append((result[part] - exact).abs().max())
                plain.append((self._plain(q[part], keys, values, row) - exact).abs().max())
        bound = 2 * torch.stack(plain).max() + torch.finfo(self.dtype).smallest_normal
        return float(torch.stack(own).max() / bound)


def trial_of(row: dict[str, Any], device: str) -> Trial:
    """For a row of `tilehound shapes --json`. Raises ValueError for a kind of problem that it lacks."""
    dtype = _DTYPES.get(row.get("dtype", ""))
    if dtype is not None and not row.get("unsupported"):
        if row["op"] == "attention" and row["mask"] in ("", None, "causal") and row["lengths"] == "equal":
            sizes = (row["batch"], row["heads"], row["kv_heads"], row["kv"] - row["q"], row["d"])
            return Attention(row["q"], dtype, device, *sizes, causal=bool(row["mask"]))
        plain = row["op"] == "gemm" and row["out_dtype"] == row["dtype"] and not row.get("groups")
        if plain and row["epilogue"] in ("", None, "bias"):
            batch = (row["batch"],) if row["batch"] > 1 else ()
            return Gemm(
                row["m"], dtype, device, row["n"], row["k"], batch, row["layout"], bool(row["epilogue"])
            )
    raise ValueError(
        "judge takes f16, bf16 and f32 GEMMs with no epilogue or a bias, and attention of equal lengths "
        f"with no mask or a causal one; not {row}"
    )
