"""The C API, which tilehound.h documents. `a`, `b`, `c`, `bias` and `d` are addresses; 0 is null."""

from collections.abc import Sequence

class Refusal(RuntimeError):
    """The call is sound, but there is no driver or kernel for it."""

class Call:
    """tilehound_gemm_args without its pointers. D is dense."""

    def __init__(
        self,
        *,
        dtype: int,
        layout: int,
        batch: int,
        m: int,
        n: int,
        k: int,
        lda: int,
        ldb: int,
        ldc: int,
        stride_a: int,
        stride_b: int,
        stride_c: int,
        alpha: float,
        beta: float,
    ) -> None: ...
    def set_epilogue(self, text: str, columns_of_d: int, /) -> None: ...
    def set_scales(
        self,
        b_type: int,
        d_type: int,
        scaling: int,
        fast_accumulation: bool,
        a_strides: Sequence[int],  # Along the batch, the lines and the blocks.
        b_strides: Sequence[int],
        /,
    ) -> None: ...
    def set_groups(self, groups: int, stride_bias: int, /) -> None: ...
    def __bytes__(self) -> bytes: ...
    dtype: int
    layout: int
    batch: int
    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int
    ldd: int
    stride_a: int
    stride_b: int
    stride_c: int
    stride_d: int
    alpha: float
    beta: float

class Attention:
    """tilehound_attention_args, without a log-sum-exp or scratch memory."""

    def __init__(
        self,
        dtype: int,
        sizes: Sequence[int],  # Batch, heads, kv_heads, queries, keys and head size.
        tensors: Sequence[Sequence[int]],  # For Q, K, V and O: the address, and the three strides.
        scale: float,
        causal: bool,
        bottom_right: bool,
        window: int,
        /,
    ) -> None: ...
    def cut(self, batch: int, query_starts: int, key_starts: int, queries: int, keys: int, /) -> None:
        """Makes `batch` sequences of variable lengths, at most these, from the call's only one."""

    def __bytes__(self) -> bytes: ...

class Winner:
    miss: int
    speedup: float
    noise: float

class Gpu:
    """A tilehound_context."""

    def winner(self, call: Call, a: int, b: int, c: int, bias: int, d: int, /) -> Winner: ...
    def prepare(self, call: Call, a: int, b: int, c: int, bias: int, d: int, /) -> int:
        """Compiles and loads the call's kernel, and returns the scratch bytes that it wants."""

    def launch(
        self,
        call: Call,
        a: int,
        b: int,
        c: int,
        bias: int,
        d: int,
        scratch: int,
        scratch_bytes: int,
        stream: int,
        /,
    ) -> None: ...
    def launch_fused(
        self, call: Call, addresses: Sequence[int], scratch: int, scratch_bytes: int, stream: int, /
    ) -> None:
        """The addresses are those of `launch`, then of A's scales, B's scales and the groups' ends."""

    def prepare_attention(self, call: Attention, /) -> int: ...
    def attend(self, call: Attention, scratch: int, scratch_bytes: int, stream: int, /) -> None: ...
    def stats(self) -> dict[str, int]: ...
    def take_warnings(self) -> list[str]: ...

def open_gpu(ordinal: int, path: str | None, mode: int, sms: int, batch_invariant: bool) -> Gpu: ...
