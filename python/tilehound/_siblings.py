"""tilehound::siblings: up to three linear layers with one input, as one product of their weights in place."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from ._gpus import fallbacks
from ._launch import Call, Output, Tensors, launch
from ._library import define
from ._product import Operands, Recipe, checked_shape, read_product
from ._product_fallback import compute_with_pytorch

_LATER = ("second", "third")
MOST_SIBLINGS = 1 + len(_LATER)


def tensors_of(a: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensors:
    return a, *(each for layer in zip(weights, biases, strict=True) for each in layer)


def read_siblings(_: object, tensors: Tensors) -> Call | str | None:
    """A Reader, of what `tensors_of` gives."""
    a, weights, biases = tensors[0], tensors[1::2], tensors[2::2]
    calls = []
    for w, bias in zip(weights, biases, strict=True):
        if not isinstance(call := read_product((), (a, w, None, bias)), Call):
            return call
        calls.append(call)
    if len({(call.fields["layout"], call.fields["ldb"]) for call in calls}) > 1:
        return None
    *firsts, n = accumulate(call.outputs[0].shape[1] for call in calls)
    fields = calls[0].fields | {"n": n, "ldd": n}
    fields |= {f"siblings[{number}].first_column": first for number, first in enumerate(firsts)}
    names = ["a", "b", "bias", *(f"{name}_{later}" for later in _LATER for name in ("b", "bias"))]
    places = {names[place]: place for place, each in enumerate(tensors) if each is not None}
    (m, _n), _strides, dtype = calls[0].outputs[0]
    return Call("gemm", fields, places | {"d": len(tensors)}, (Output((m, n), (n, 1), dtype),))


def _allocate(a: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> Tensor:
    layers = zip(weights, biases, strict=True)
    return a.new_empty(
        a.shape[0], sum(checked_shape(Operands(a, w, bias=bias), Recipe())[1] for w, bias in layers)
    )


def _multiply(a: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> Tensor:
    result = launch(read_siblings, (), tensors_of(a, weights, biases), eager=False)
    if isinstance(result, Tensor):
        return result
    fallbacks[result or "tensor"] += 1
    d = _allocate(a, weights, biases)
    for columns, w, bias in zip(d.split([len(w) for w in weights], 1), weights, biases, strict=True):
        compute_with_pytorch(columns, Operands(a, w, bias=bias), Recipe())
    return d


siblings = define("siblings(Tensor a, Tensor[] weights, Tensor?[] biases) -> Tensor", _multiply, _allocate)
