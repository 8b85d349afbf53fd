"""The C API. Its documentation is in tilehound.h, whose constants these are."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

F16: int
BF16: int
F32: int
E4M3: int
E5M2: int
LAYOUT_TN: int
LAYOUT_NN: int
LAYOUT_NT: int
LAYOUT_TT: int
SCALING_NONE: int
SCALING_TENSOR: int
SCALING_ROW: int
SCALING_BLOCK: int
SCALING_DYNAMIC: int
TOP_LEFT: int
BOTTOM_RIGHT: int
MODE_MIXED: int
MODE_OFFLINE: int
MODE_SERVER: int
MISS_UNTUNED: int
MISS_OUT_OF_RANGE: int
MISS_OPERANDS: int
MISS_SLOWER: int
MOE_SWIGLU: int
MOE_GEGLU: int
MOE_GEGLU_TANH: int
MOE_RELU2: int
EXPERTS_PLAIN: int
EXPERTS_FP8: int
GATE_SILU: int
GATE_GELU_TANH: int
MAX_SMS: int
PACKED_NONE: int
PACKED_INT4_G32: int
PACKED_INT4_G64: int
PACKED_INT4_G128: int
PACKED_INT4_G32_ZEROS: int
PACKED_INT4_G64_ZEROS: int
PACKED_INT4_G128_ZEROS: int
PACKED_MXFP4: int
PACKED_MXFP4_WIDE: int
PACKED_NVFP4: int
PACKED_E4M3: int
PACKED_E5M2: int
PACKED_E4M3_BLOCKS: int
PACKED_LOSSLESS: int
PACKED_SPARSE: int
PACKED_SPARSE_FP8: int

class Refusal(RuntimeError):
    """A sound call for which there is no GPU or no kernel."""

class Unsupported(Refusal):
    """A sound call with a type, size or alignment that no kernel could take."""

def check(operation: str, fields: Mapping[str, object]) -> None:
    """Raises as a plan for these fields of the operation's struct would, but needs no GPU."""

def measure_packed(fields: Mapping[str, int], stream: int) -> tuple[int, int, bool]:
    """The bytes of all matrices and of one, and whether the weight shrinks."""

def pack(fields: Mapping[str, int], stream: int) -> None: ...
def unpack(fields: Mapping[str, int], stream: int) -> None: ...

class Route:
    def __init__(self, rules: ModuleType) -> None: ...
    def is_watched(self) -> bool: ...
    def launch(
        self, read: object, options: object, tensors: tuple[Tensor | None, ...], eager: bool
    ) -> Any: ...

class Plan:
    @property
    def scratch_bytes(self) -> int: ...
    @property
    def expected_us(self) -> float:
        """The time of a first choice; 0 if the policy cannot say."""
    @property
    def margin(self) -> float:
        """Nine times in ten, the true time is within a factor of 1 + margin of that."""
    @property
    def miss(self) -> int:
        """Why it has no kernel; 0 if it has one."""

class Gpu:
    def plan(
        self, operation: str, fields: Mapping[str, object], places: Mapping[str, int], tuned_only: bool
    ) -> Plan:
        """`places` tells, by an operand's name, which of a run's tensors it is."""
    def forecast(self, fields: Mapping[str, object]) -> tuple[float, float]: ...
    def stats(self) -> dict[str, int]: ...
    def take_warnings(self) -> list[str]: ...

def open_gpu(ordinal: int, path: str | None, mode: int, sms: int, batch_invariant: bool) -> Gpu: ...
