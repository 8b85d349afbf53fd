"""Finds a product in an ATen graph, with as much of the pointwise work after it as an epilogue can do."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from .._epilogues import GATED_PAIRS
from .._launch import is_constrained
from .._product import read_product
from .._product_operators import read_arguments, whole_product
from .._worth import is_worth_splitting
from .activations import find_activation
from .attention import ATTENTIONS
from .derivatives import find_derivative
from .graph import (
    CAST,
    RESHAPES,
    Rewrite,
    Unsupported,
    are_equal,
    arguments,
    aten,
    insert,
    is_call,
    is_own,
    is_view,
    on_samples,
    only_user,
    replace,
    sample,
    value,
)

# With the place of the first factor among the arguments.
PRODUCTS = {
    aten.mm.default: 0,
    aten.addmm.default: 1,
    aten.bmm.default: 0,
    aten.baddbmm.default: 1,
    aten._scaled_mm.default: 0,
    aten._grouped_mm.default: 0,
}
_PAIR_OF = {function: pair for pair, function in GATED_PAIRS.items()}


class _Product(NamedTuple):
    """What `last` computes, in the terms of Operands."""

    last: Node
    dtype: torch.dtype
    a: Node
    b: Node
    c: Node | None = None
    bias: Node | None = None
    scale_a: Node | None = None
    scale_b: Node | None = None
    offsets: Node | None = None
    fast_accumulation: bool = False
    half: int | None = None  # It has only this half of the columns of `b` and `bias`.
    activation: str | None = None
    up: Any = None  # The other _Product of a gated pair.
    column_scale: Node | float | None = None
    is_backward: bool = False  # As in Recipe.
    rows: list[Any] | None = None  # The sizes of `last` but for its last, if it was reshaped.

    @property
    def columns(self) -> Any:
        return value(self.last).shape[-1]


def _is_row(node: object, product: _Product, *dtypes: torch.dtype) -> bool:
    """Whether it has one value for each column, and leaves the product's shape as it is."""
    row = value(node) if isinstance(node, Node) else None
    return (
        isinstance(row, torch.Tensor)
        and row.dtype in dtypes
        and 0 < row.dim() <= value(product.last).dim()
        and are_equal(row.shape, [*[1] * (row.dim() - 1), product.columns])
    )


def _read(node: Any) -> _Product:
    given, first = arguments(node), PRODUCTS[node.target]
    if given.get("alpha", 1) != 1 or given.get("beta", 1) != 1 or given.get("scale_result") is not None:
        raise Unsupported("the product is scaled by alpha, beta or scale_result")
    product = _Product(node, value(node).dtype, *node.args[first : first + 2])._replace(
        bias=given.get("bias"),
        scale_a=given.get("scale_a"),
        scale_b=given.get("scale_b"),
        offsets=given.get("offs"),
        fast_accumulation=bool(given.get("use_fast_accum")),
    )
    if node.target is aten._grouped_mm.default and (product.offsets is None or product.bias is not None):
        raise Unsupported("the groups do not divide the rows")
    if not first:
        return product
    addend = node.args[0]
    is_bias = _is_row(addend, product, product.dtype)
    return product._replace(bias=addend) if is_bias else product._replace(c=addend)


def _onward(product: _Product, until: torch.dtype | None = None) -> _Product:
    """Past the reshapes that keep its rows and the casts that keep its values, or until it has that type."""
    while value(product.last).dtype != until and (user := only_user(product.last, CAST, *RESHAPES)):
        result = value(user)
        if result.dtype not in (product.dtype, torch.float32):
            break
        if not are_equal(result.shape[-1:], [product.columns]):
            break
        sizes: Any = user.args[1]
        product = product._replace(last=user, rows=product.rows if user.target is CAST else list(sizes[:-1]))
    return product


def _next_step(product: _Product, target: object) -> tuple[Node, Any]:
    """The only user, if it is this binary operator, and its other operand. That is None if there is none."""
    user = only_user(product.last, target)
    if user is None or user.kwargs or not are_equal(value(user).shape, value(product.last).shape):
        return product.last, None
    others = [each for each in user.args if each is not product.last]
    return user, others[0] if len(others) == 1 else None


def _with_bias(product: _Product) -> _Product | None:
    user, bias = _next_step(product, aten.add.Tensor)
    if product.bias is None and _is_row(bias, product, product.dtype):
        return product._replace(last=user, bias=bias)
    return None


def _with_activation(product: _Product) -> _Product | None:
    found = find_activation(product.last)
    return product._replace(last=found[0], activation=found[1]) if found else None


def _halves(product: _Product) -> list[_Product]:
    """Those that `chunk` makes of its columns."""
    split = only_user(product.last, aten.split.Tensor, aten.split_with_sizes.default)
    if split is None or not all(is_call(user, operator.getitem) for user in split.users):
        return []
    shape = [*value(product.last).shape[:-1], product.columns // 2]
    if len(value(split)) != 2 or not all(are_equal(each.shape, shape) for each in value(split)):
        return []
    users: Any = split.users
    return [_onward(product._replace(last=user, half=user.args[1] % 2)) for user in users]


def are_the_same(one: Any, other: Any) -> bool:
    """Each layer reshapes and casts its input anew."""
    return one is other or (
        is_call(one, CAST, *RESHAPES)
        and one.target is other.target
        and value(one).dtype == value(other).dtype
        and are_equal(value(one).shape, value(other).shape)
        and are_the_same(one.args[0], other.args[0])
    )


def _linear_product_at(last: Any) -> _Product | None:
    node = last
    steps = (
        CAST,
        *RESHAPES,
        aten.add.Tensor,
        operator.getitem,
        aten.split.Tensor,
        aten.split_with_sizes.default,
    )
    while is_call(node, *steps):
        node = node.args[0]
    if not is_call(node, aten.mm.default, aten.addmm.default):
        return None
    try:
        product = _onward(_read(node))
    except Unsupported:
        return None
    product = _onward(_with_bias(product) or product)
    return next((each for each in (product, *_halves(product)) if each.last is last), None)


def _with_up(gate: _Product) -> _Product | None:
    user, other = _next_step(gate, aten.mul.Tensor)
    up = _linear_product_at(other) if gate.activation and gate.scale_a is gate.offsets is None else None
    if up is None or up.c is not None or len(other.users) != 1 or not are_the_same(gate.a, up.a):
        return None
    if not are_equal(value(other).shape, value(user).shape):
        return None
    return gate._replace(last=user, activation=_PAIR_OF[str(gate.activation)], up=up)


def _with_scale(product: _Product) -> _Product | None:
    user, scale = _next_step(product, aten.mul.Tensor)
    if isinstance(scale, int | float) or _is_row(scale, product, product.dtype, torch.float32):
        return product._replace(last=user, column_scale=scale)
    return None


def _with_residual(product: _Product) -> _Product | None:
    user, c = _next_step(product, aten.add.Tensor)
    if is_call(c, CAST) and value(c).dtype == torch.float32:
        c = c.args[0]
    if not isinstance(c, Node) or getattr(value(c), "dtype", None) != product.dtype:
        return None
    return product._replace(last=user, c=c) if are_equal(value(c).shape, value(user).shape) else None


def _with_derivative(product: _Product) -> _Product | None:
    found = find_derivative(product.last, product.dtype) if product.bias is product.scale_a is None else None
    if found is None or not are_equal(value(found[0]).shape, value(product.last).shape):
        return None
    last, x, activation = found
    if not are_equal(value(x).shape[-1:], [product.columns]):
        return None
    return product._replace(last=last, c=x, activation=activation, is_backward=True)


def _widened(product: _Product) -> Iterator[_Product]:
    """A weight's gradient under autocast, which is stored in fp32, and perhaps added to an earlier one."""
    cast = only_user(product.last, CAST)
    if (
        cast
        and value(cast).dtype == torch.float32
        and product.bias is product.scale_a is product.offsets is None
    ):
        yield (wide := product._replace(last=cast, dtype=torch.float32))
        user, c = _next_step(wide, aten.add.Tensor)
        if getattr(value(c) if isinstance(c, Node) else c, "dtype", None) == torch.float32 and are_equal(
            value(c).shape, value(cast).shape
        ):
            yield wide._replace(last=user, c=c)


def _longer(product: _Product, *steps: Callable[[_Product], _Product | None]) -> Iterator[_Product]:
    """With more and more of these steps, each where it applies."""
    for step in steps:
        if extended := step(_onward(product)):
            product = extended
            yield product


def _with_epilogues(product: _Product) -> Iterator[_Product]:
    yield from _widened(product)
    yield from _longer(product, _with_derivative)
    biased = _onward(_with_bias(_onward(product)) or product)
    if biased.bias is not product.bias:
        yield biased
    for start in (biased, *_halves(biased)):
        for each in _longer(start, _with_activation, _with_up, _with_scale, _with_residual):
            if each.half is None or each.up is not None:
                yield each


def _is_only_stored(node: Node) -> bool:
    """Whether no user is one into which Inductor could fuse the work that makes it.

    A bias's gradient only reads it once more, which still costs less than that work's own pass.
    """
    return all(
        _is_only_stored(user)
        if is_view(user)
        else user.op == "output"
        or is_own(user)
        or (is_call(user, aten.sum.dim_IntList) and user.args[1] == [0] and len(node.users) > 1)
        or is_call(user, *PRODUCTS, *ATTENTIONS, aten.convolution.default)
        for user in node.users
    )


def _arguments(product: _Product, call: Callable[..., Any], device: torch.device) -> tuple[Any, ...]:
    """Of tilehound::product. `call` applies an operator to nodes, or to their samples."""
    n = product.columns

    def weights(part: _Product) -> list[Any]:
        w = call(aten.permute.default, part.b, [1, 0] if value(part.b).dim() == 2 else [0, 2, 1])
        both = [w, part.bias and call(aten.reshape.default, part.bias, [-1])]
        if part.half is None:
            return both
        bounds = (0, part.half * n, (part.half + 1) * n)
        return [None if each is None else call(aten.slice.Tensor, each, *bounds) for each in both]

    (w, bias), (w_up, bias_up) = weights(product), weights(product.up) if product.up else (None, None)
    c, scale = product.c, product.column_scale
    if c is not None and (product.rows is not None or product.is_backward):
        c = call(aten.reshape.default, c, [-1, n])
    if isinstance(scale, Node):
        scale = call(CAST, call(aten.reshape.default, scale, [n]), torch.float32)
    elif scale is not None:
        scale = call(aten.full.default, [n], scale, dtype=torch.float32, device=device)
    tensors = (product.a, w, c, bias, product.scale_a, product.scale_b, product.offsets, w_up, bias_up, scale)
    return *tensors, product.activation, product.dtype, product.fast_accumulation, product.is_backward


def _apply(product: _Product) -> None:
    call = partial(insert, product.last)
    result = call(whole_product, *_arguments(product, call, value(product.last).device))
    if product.rows is not None:
        result = call(aten.reshape.default, result, [*product.rows, product.columns])
    replace(product.last, result)


def _rewrite(product: _Product, saves_pass: bool) -> Rewrite:
    operands, recipe = read_arguments(*map_arg(_arguments(product, on_samples, torch.device("meta")), sample))
    return Rewrite(product.last, read_product, recipe, operands, partial(_apply, product), saves_pass)


def _concatenation_after(node: Node) -> Any:
    """That of two tensors' columns, if it is the only use of this product's activation."""
    product = _read(node)
    if value(node).dim() != 2 or product.dtype != torch.bfloat16 or not isinstance(product.columns, int):
        return None
    activated = _with_activation(_onward(product))
    joined: Any = activated and only_user(_onward(activated).last, aten.cat.default)
    if joined is None or len(joined.args[0]) != 2 or value(joined).dtype != product.dtype:
        return None
    parts = [value(each) for each in joined.args[0]]
    is_plain = all(each.dtype == product.dtype and isinstance(each.shape[-1], int) for each in parts)
    return joined if is_plain and arguments(joined)["dim"] in (-1, value(joined).dim() - 1) else None


def split_concatenation(node: Node, before: Node) -> None:
    """Turns cat([x, activation(node)]) @ b into the sum of two products, so that nothing is copied.

    Only in bfloat16, where neither half of the sum can overflow sooner than the whole.
    """
    if (joined := _concatenation_after(node)) is None:
        return
    rows = only_user(joined, *RESHAPES) or joined
    user = only_user(rows, aten.mm.default, aten.addmm.default)
    if user is None or user > before or not are_equal(value(rows).shape[-1:], value(joined).shape[-1:]):
        return
    whole = _read(user)
    if whole.a is not rows or whole.b is rows or whole.c is not None:
        return
    m, n = sample(user).shape
    if is_constrained(whole.dtype) or not is_worth_splitting(m, n, sample(rows).shape[1]):
        return
    call, start, sums = partial(insert, user), 0, []
    for part, bias in zip(joined.args[0], (whole.bias, None), strict=True):
        k = value(part).shape[-1]
        factors = (
            call(aten.reshape.default, part, [-1, k]),
            call(aten.slice.Tensor, whole.b, 0, start, start + k),
        )
        sums.append(call(aten.addmm.default, bias, *factors) if bias else call(aten.mm.default, *factors))
        start += k
    replace(user, call(aten.add.Tensor, *sums))


def plain_layer(node: Node) -> tuple[Node, Node, Node | None] | None:
    """Its factors and bias, if it is a linear layer of a fixed width."""
    if not is_call(node, aten.mm.default, aten.addmm.default) or not sample(node).is_contiguous():
        return None
    try:
        product = _read(node)
    except Unsupported:
        return None
    is_vector = product.bias is None or value(product.bias).dim() == 1
    is_plain = is_vector and product.c is None and isinstance(product.columns, int)
    return (product.a, product.b, product.bias) if is_plain else None


def product_rewrites(node: Node) -> list[Rewrite]:
    """The best first: those whose epilogue saves a pass over memory, and then the product alone."""
    product, fused = _read(node), []
    if not sample(node).is_contiguous():
        raise Unsupported("the result's rows are padded")
    if value(node).dim() == 2 and isinstance(product.columns, int) and product.c is None:
        for each in _with_epilogues(product):
            each = _onward(each, until=each.dtype)
            result = sample(each.last)
            if result.dtype == each.dtype and result.is_contiguous() and _is_only_stored(each.last):
                fused.append(_rewrite(each, saves_pass=True))
    return [*reversed(fused), _rewrite(product, saves_pass=False)]
