"""Puts tilehound's operators into an ATen graph where they are expected to win."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch.fx import Graph, Node

from .. import _cuda, _gpus
from .._coverage import AS_FAST, OWN
from .._launch import Call, is_constrained, plan
from .._product import read_product
from .._siblings import read_siblings
from .._worth import UNTUNED, Launch, is_worthwhile
from .attention import ATTENTIONS, Readings, attention_rewrites
from .experts import experts_rewrites
from .graph import Rewrite, Unsupported, aten, is_call, is_own, sample, value
from .patches import unfold_patches
from .products import PRODUCTS, product_rewrites, split_concatenation
from .siblings import sibling_rewrites
from .tables import TABLE_SOURCES, store_table

_REASONS = {
    "dtype": "no kernel takes the type, or TF32 is allowed",
    "shape": "no kernel takes the sizes",
    "no_kernel": "there is no kernel for this GPU",
    "slower": AS_FAST,
}
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_PRODUCT_READERS = (read_product, read_siblings)
# Attention drops copies that would hide an epilogue. Neither experts' products nor an up projection must be
# taken by themselves first.
_STAGES: tuple[Callable[[Rewrite], bool], ...] = (
    lambda rewrite: rewrite.read not in _PRODUCT_READERS,
    lambda rewrite: rewrite.saves_pass,
    lambda rewrite: rewrite.read is read_siblings,
    lambda rewrite: rewrite.read is read_product,
)


def _multiply_adds(node: Node) -> int:
    """Attention counts every key. 0 for a node that is no matrix work."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    inputs = [each for each in node.args if isinstance(each, Node)]
    if is_call(node, *PRODUCTS) or (is_own(node) and name in ("gemm", "fused_gemm")):
        a, b = map(sample, inputs[PRODUCTS.get(node.target, 0) :][:2])
        return int(a.numel() * b.shape[-1])
    if is_own(node) and name == "packed_product":
        a, w_up, shape = sample(inputs[0]), node.args[7], node.args[10]
        return int(a.numel() * shape[-2] * (1 if w_up is None else 2))  # type: ignore[index]
    if is_own(node) and name == "moe":
        gate_up, down, ids = map(sample, inputs[1:4])
        shapes: Any = node.args[-1] or (*gate_up.shape, *down.shape)  # Packed weights come as bytes.
        return int(ids.numel() * (shapes[1] * shapes[2] + shapes[4] * shapes[5]))
    if name.startswith("_scaled_dot_product_") or (is_own(node) and name.startswith("attention")):
        backward = name.endswith("backward")
        q, k = map(sample, inputs[backward:][:2])
        return int(q.numel() * k.shape[2] * (5 if backward else 2))
    if is_call(node, *_CONVOLUTIONS):
        backward = name.endswith("backward")
        result, weight = sample(inputs[0] if backward else node), sample(inputs[1 + backward])
        return int(result.numel() * weight[0].numel() * (1 + backward))
    return 0


def _writes(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and (schema.is_mutable or "resize_storage" in schema.name)


def _is_on_gpu(node: Node) -> bool:
    return bool(value(node.args[0]).device.type == _cuda.DEVICE_TYPE)


def _is_on_hopper(node: Node) -> bool:
    return _is_on_gpu(node) and _cuda.is_hopper(value(node).get_device())


def call_of(rewrite: Rewrite) -> Call:
    try:
        call = rewrite.read(rewrite.options, rewrite.tensors)
    except ValueError:
        call = "shape"
    if not isinstance(call, Call):
        raise Unsupported(_REASONS[call] if call else "an operand would have to be copied")
    return call


def ordinal_of(rewrite: Rewrite) -> int:
    return int(value(rewrite.last).get_device())


def _check_worth(rewrite: Rewrite, launch: Launch) -> None:
    call, ordinal = call_of(rewrite), ordinal_of(rewrite)
    winner = plan(lambda *_: call._replace(tuned_only=True), None, rewrite.tensors, ordinal)
    tuned = not isinstance(winner, str)
    if isinstance(winner, str) and winner not in UNTUNED:
        raise Unsupported(_REASONS[winner])
    if not tuned and not _cuda.is_hopper(ordinal):
        raise Unsupported("only tuned kernels are used on this GPU")
    first: Any = rewrite.tensors[0]
    is_bound = is_constrained(first.dtype) if rewrite.read in _PRODUCT_READERS else any(_gpus.constraints())
    if not is_bound and not is_worthwhile(call, launch, rewrite.saves_pass, tuned, ordinal):
        raise Unsupported(AS_FAST)


class Rewriter:
    def __init__(self, graph: Graph) -> None:
        # A rewrite may read an operand later than the graph did, and FSDP frees weights midway.
        self._first_write = next(filter(_writes, graph.nodes), None) or graph.output_node()
        for node in filter(_is_on_hopper, graph.find_nodes(op="call_function", target=_CONVOLUTIONS[0])):
            with suppress(Unsupported):
                unfold_patches(node)
        for node in [node for node in graph.nodes if is_call(node, *PRODUCTS) and _is_on_hopper(node)]:
            with suppress(Unsupported):
                if not node._erased:
                    split_concatenation(node, self._first_write)
        for node in [node for node in graph.nodes if is_call(node, *TABLE_SOURCES)]:
            with suppress(Unsupported):
                if value(node).device.type == _cuda.DEVICE_TYPE:
                    store_table(node)
        self._work: dict[Node, int] = {}
        for node in graph.nodes:
            with suppress(Unsupported):
                if work := _multiply_adds(node):
                    self._work[node] = work
        self._reasons: dict[Node, str] = {}
        self._readings: Readings = {}

    def _rewrites(self, node: Node) -> list[Rewrite]:
        if is_call(node, *_CONVOLUTIONS):
            raise Unsupported("there are no kernels for convolutions")
        if not is_call(node, *PRODUCTS, *ATTENTIONS):
            raise Unsupported("this form of attention is PyTorch's")
        if not _is_on_gpu(node):
            raise Unsupported("it is not on a GPU")
        found = (
            [*experts_rewrites(node), *sibling_rewrites(node), *product_rewrites(node)]
            if node.target in PRODUCTS
            else attention_rewrites(node, self._readings)
        )
        found = [each for each in found if each.last < self._first_write]
        if not found:
            raise Unsupported("the graph writes in place before it")
        return found

    def choices(self) -> Iterator[tuple[Node, list[Rewrite]]]:
        """For each node that is still there, the best first."""
        for node in self._work:
            if not node._erased and (node.target in ATTENTIONS or not is_own(node)):
                try:
                    yield node, self._rewrites(node)
                except Unsupported as reason:
                    self._reasons[node] = str(reason)

    def rewrite(self, launch: Launch) -> Iterator[Rewrite]:
        """Yields each before it is applied."""
        for is_due in _STAGES:
            for node, rewrites in self.choices():
                for rewrite in filter(is_due, rewrites):
                    try:
                        _check_worth(rewrite, launch)
                    except Unsupported as reason:
                        self._reasons[node] = str(reason)
                    else:
                        yield rewrite
                        rewrite.apply()
                        break

    def work(self) -> Counter[str]:
        """Multiply-adds, under OWN or the reason why they were left."""
        counts: Counter[str] = Counter()
        for node, work in self._work.items():
            counts[OWN if node._erased or is_own(node) else self._reasons[node]] += work
        return counts
