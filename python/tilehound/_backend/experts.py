"""Finds a mixture-of-experts layer in an ATen graph.

It is read backwards from the sum over a token's experts. Its rows are pairs of a token and an expert: either
sorted by expert for grouped products, or in the tokens' order, each with a copy of its expert's weights.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from .. import _gpus
from .._moe import read_moe
from .._moe_formula import Gate
from .._moe_packed import Packing
from .activations import find_gate
from .graph import (
    CAST,
    KEEP_ORDER,
    Rewrite,
    are_equal,
    arguments,
    aten,
    insert,
    is_call,
    on_samples,
    only_user,
    replace,
    sample,
    unshaped,
    value,
)

_AFTER_DOWN = (
    *(*KEEP_ORDER, aten.add.Tensor, aten.mul.Tensor, aten.where.self),
    *(aten.index.Tensor, aten.index_put.default),
)


class _Mismatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _inputs(node: Any, target: object, *names: str, **others: object) -> list[Any]:
    """Of a call whose `others` have these values."""
    _require(is_call(node, target))
    given = arguments(node)
    _require(all(given[name] == each for name, each in others.items()))
    return [given[name] for name in names]


def _shape(node: Any) -> list[Any]:
    _require(isinstance(node, Node) and isinstance(value(node), torch.Tensor))
    return list(value(node).shape)


def _only_index(indices: list[Any]) -> Any:
    _require(len(indices) == 1 and len(_shape(indices[0])) == 1)
    _require(value(indices[0]).dtype in (torch.int32, torch.int64))
    return indices[0]


def _gathered(node: Node) -> tuple[Any, Any]:
    table, indices = _inputs(node, aten.index.Tensor, "self", "indices")
    return table, _only_index(indices)


def _weighted(node: Any, width: Any) -> tuple[Any, Any]:
    """Rows of this width, and the factor of each if they have one."""
    if not is_call(node, aten.mul.Tensor):
        return node, None
    rows, weights = node.args
    _require(are_equal(_shape(rows)[-1:], [width]) and are_equal(_shape(weights), [*_shape(rows)[:-1], 1]))
    return unshaped(rows), unshaped(weights)


def _scattered(node: Node) -> tuple[Any, Any]:
    """The values, and the place of each. A sort's indices leave nothing of what was there."""
    old, indices, values = _inputs(
        node, aten.index_put.default, "self", "indices", "values", accumulate=False
    )
    _require(are_equal(_shape(old), _shape(values)))
    return values, _only_index(indices)


def _unsorted(node: Node) -> tuple[Any, Any]:
    """The sorted rows and the sort's indices, or else the same rows and None."""
    if is_call(node, aten.index_put.default):
        return _scattered(node)
    if not is_call(node, aten.index.Tensor):
        return node, None
    rows, inverse = _gathered(node)
    places, order = _scattered(inverse)
    _inputs(places, torch.ops.prims.iota.default, start=0, step=1)
    return rows, order


class _Projection(NamedTuple):
    product: Node
    rows: Node
    weights: Node
    transposed: bool
    bias: Node | None = None


class _Routing(ABC):
    def __init__(self, tokens: Any, top: int) -> None:
        self.tokens, self.top = tokens, top
        self.ids: Any = None  # One for each pair, in the tokens' order.

    def projection(self, node: Any) -> _Projection:
        if not is_call(node, aten.add.Tensor):
            return self._product(node)
        product, addend = _inputs(node, aten.add.Tensor, "self", "other", alpha=1)
        found, (bias, ids) = self._product(unshaped(product)), _gathered(addend)
        _require(are_equal(_shape(product), _shape(addend)) and self._are_ids(ids, found))
        return found._replace(bias=bias)

    @abstractmethod
    def _product(self, node: Any) -> _Projection: ...

    @abstractmethod
    def _are_ids(self, node: Node, projection: _Projection) -> bool:
        """Whether it has the expert of each row."""

    @abstractmethod
    def x(self, rows: Node) -> Any:
        """The tokens of which these rows are copies."""


class _Sorted(_Routing):
    def __init__(self, tokens: Any, top: int, order: Any) -> None:
        super().__init__(tokens, top)
        _require(is_call(order, operator.getitem) and order.args[1] == 1)
        self._order, self._sort = order, order.args[0]
        (self.ids,) = _inputs(self._sort, aten.sort.default, "self", descending=False)
        _require(are_equal(_shape(self.ids), [tokens * top]))
        self._first_masked: set[Any] = set()

    def _are_sorted_ids(self, node: Any) -> bool:
        return is_call(node, operator.getitem) and node.args == (self._sort, 0)

    def _are_ids(self, node: Any, projection: _Projection) -> bool:
        if is_call(node, aten.clamp_max.default) and node.args[1] == _shape(projection.weights)[0] - 1:
            node = node.args[0]
        return self._are_sorted_ids(node)

    def _unmasked(self, node: Any) -> Any:
        """Without the zeros for another GPU's experts, which `moe` skips."""
        if not is_call(node, aten.where.self):
            return node
        mask, filler, rows = node.args
        ids, first = _inputs(unshaped(mask), aten.ge.Scalar, "self", "other")
        _require(self._are_sorted_ids(ids) and are_equal(_shape(mask), [_shape(rows)[0], 1]))
        _inputs(filler, aten.full.default, size=[], fill_value=0)
        self._first_masked.add(first)
        return rows

    def projection(self, node: Any) -> _Projection:
        return super().projection(self._unmasked(node))

    def _product(self, node: Any) -> _Projection:
        rows, weights, ends = _inputs(node, aten._grouped_mm.default, "self", "mat2", "offs", bias=None)
        experts = _shape(weights)[0]
        _require(len(_shape(weights)) == 3 and isinstance(experts, int) and experts > 1)
        (counts,) = _inputs(ends, aten.cumsum.default, "self", dim=0)
        (counted,) = _inputs(counts, aten.histc.default, "self", bins=experts, min=0, max=experts - 1)
        if is_call(counted, CAST) and value(counted).element_size() >= 4:
            counted = counted.args[0]
        _require(counted is self.ids or self._are_sorted_ids(counted))
        found = _Projection(node, self._unmasked(rows), weights, transposed=True)
        _require(self._first_masked <= {experts})
        return found

    def x(self, rows: Node) -> Any:
        x, token = _gathered(rows)
        _inputs(token, aten.div.Tensor_mode, self=self._order, other=self.top, rounding_mode="floor")
        _require(are_equal(_shape(x)[:-1], [self.tokens]))
        return x


class _Batched(_Routing):
    def _are_ids(self, node: Node, projection: _Projection) -> bool:
        return node is self.ids

    def _product(self, node: Any) -> _Projection:
        left, right = _inputs(node, aten.bmm.default, "self", "mat2")
        transposed = not is_call(left, aten.index.Tensor)
        rows, (weights, ids) = (left, _gathered(right)) if transposed else (right, _gathered(left))
        self.ids = self.ids or ids
        _require(ids is self.ids and are_equal(_shape(ids), [self.tokens * self.top]))
        _require(
            are_equal([_shape(rows)[1 if transposed else 2]], [1]) and isinstance(_shape(weights)[0], int)
        )
        return _Projection(node, unshaped(rows), weights, transposed)

    def x(self, rows: Any) -> Any:
        if self.top == 1 and not is_call(rows, aten.expand.default):
            return rows
        (x,) = _inputs(rows, aten.expand.default, "self")
        _require(are_equal(_shape(x), [self.tokens, 1, _shape(rows)[-1]]))
        _require(are_equal(_shape(rows)[:-1], [self.tokens, self.top]))
        return x


class _Layer(NamedTuple):
    last: Node
    routing: _Routing
    x: Node
    weights: Node
    up: _Projection
    gate: Gate
    down: _Projection


def _is_closed(first: Node, last: Node) -> bool:
    """Whether all that follows from `first` passes through `last`, unlike what a backward pass keeps."""
    waiting, seen = [first], {first, last}
    while waiting:
        users = waiting.pop().users.keys() - seen
        if any(user > last for user in users):
            return False
        seen |= users
        waiting += users
    return True


def _read(product: Node) -> _Layer:
    total: Any = product
    while not is_call(total, aten.sum.dim_IntList):
        total = only_user(total, *_AFTER_DOWN, aten.sum.dim_IntList)
        _require(total)
    (terms,) = _inputs(total, aten.sum.dim_IntList, "self", dim=[1], keepdim=False)
    _require(len(_shape(terms)) == 3 and isinstance(_shape(terms)[1], int))
    _require(value(total).is_floating_point())
    tokens, top, hidden = _shape(terms)
    rows, weights = _weighted(unshaped(terms), hidden)
    rows, order = _unsorted(rows)
    if order and weights is None:
        rows, weights = _weighted(rows, hidden)
        weights, places = _gathered(weights)
        _require(places is order and are_equal(_shape(weights)[:1], [tokens * top]))
    routing = _Sorted(tokens, top, order) if order else _Batched(tokens, top)
    down = routing.projection(rows)
    gated: Any = find_gate(down.rows)
    _require(weights and gated and down.product is product)
    up = routing.projection(gated[0])
    last: Any = total if value(total).dtype == value(product).dtype else only_user(total, CAST)
    _require(last and value(last).dtype == value(product).dtype and _is_closed(up.product, last))
    _require(are_equal(_shape(down.rows)[:-1], [tokens * top]) and isinstance(hidden, int))
    _require(are_equal([_shape(up.weights)[1 if up.transposed else 2]], [hidden]))
    return _Layer(last, routing, routing.x(up.rows), weights, up, gated[1], down)


def _arguments(layer: _Layer, call: Callable[..., Any]) -> tuple[Any, ...]:
    """The tensors of tilehound::moe. `call` applies an operator to nodes, or to their samples."""
    ids, top = layer.routing.ids, layer.routing.top
    if isinstance(layer.routing, _Batched):  # A negative index counts from the end.
        ids = call(aten.remainder.Scalar, ids, _shape(layer.up.weights)[0])
    matrices = [
        call(aten.permute.default, each.weights, [0, 2, 1]) if each.transposed else each.weights
        for each in (layer.up, layer.down)
    ]
    x = call(aten.reshape.default, layer.x, [-1, _shape(layer.last)[1]])
    pairs = [call(aten.reshape.default, each, [-1, top]) for each in (ids, layer.weights)]
    return x, *matrices, *pairs, layer.up.bias, layer.down.bias, None, None


def _options(layer: _Layer) -> tuple[Any, ...]:
    return *layer.gate, 1, *Packing()


def _apply(layer: _Layer) -> None:
    call = partial(insert, layer.last)
    replace(layer.last, call(torch.ops.tilehound.moe.default, *_arguments(layer, call), *_options(layer)))


def experts_rewrites(node: Node) -> list[Rewrite]:
    """Of the layer whose second product this is."""
    try:
        layer = _read(node)
        _require(not _gpus.constraints().sms)
    except _Mismatch:
        return []
    tensors = map_arg(_arguments(layer, on_samples), sample)
    return [Rewrite(layer.last, read_moe, _options(layer), tensors, partial(_apply, layer), saves_pass=True)]
