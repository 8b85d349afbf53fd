"""Records the products with a weight, and the attention, of one forward pass."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from .weightless import aten, tensors_in, weightless

# Which argument is the left operand. The right one follows it.
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.matmul: 0, aten.addmm: 1, aten.baddbmm: 1}
# Experts are the matrices of one tensor, or a list of modules.
_LISTED_EXPERT = re.compile(r"(?<=experts)\.(?:expert_)?\d+(?=\.)")


@dataclass
class Call:
    """`sizes` may change with the input. `facts` do not."""

    facts: dict[str, Any]
    sizes: dict[str, int] = field(default_factory=dict)


def weight_name(parameter: str) -> str:
    """The same for a layer of all experts."""
    return _LISTED_EXPERT.sub("", parameter).removesuffix(".weight")


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device="meta")


class Recorder:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._names = {module: name for name, module in model.named_modules()}
        self._weights: dict[int, list[str]] = {}  # By storage. Tied weights have several names.
        for name, parameter in self._parameters.items():
            self._weights.setdefault(_storage(parameter), []).append(name)

    def record(self, run: Callable[[], object]) -> list[Call]:
        self._calls: list[Call] = []
        self._running = [""]
        self._prepared: dict[int, list[str]] = {}
        self._inputs: dict[Any, int] = {}
        self._experts: dict[str, tuple[Call, set[Any]]] = {}
        self._alive: list[Tensor] = []  # So that no other storage gets the address of one that is noted.
        self._products = 0
        self._scores: tuple[int, ...] = ()
        with self._hooks(), weightless(self):
            run()
        return self._calls

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        def enter(module: nn.Module, _: object) -> None:
            self._running.append(self._names.get(module, self._running[-1]))

        def leave(*_: object) -> None:
            self._running.pop()

        with ExitStack() as stack:
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
            stack.enter_context(nn.modules.module.register_module_forward_hook(leave, always_call=True))
            if hasattr(self._model, "set_attn_implementation"):
                from transformers import AttentionInterface

                stack.enter_context(mock.patch.dict(AttentionInterface._global_mapping, eager=self._attend))
            yield

    def _name_of(self, tensor: Tensor) -> str | None:
        names = self._weights.get(_storage(tensor)) or self._prepared.get(_storage(tensor))
        if not names:
            return None
        return next((name for name in names if name.startswith(self._running[-1] + ".")), names[0])

    def replace(self, func: Any, args: Sequence[Any]) -> Any:
        operator = func.overloadpacket
        if operator is aten.linear and (name := self._name_of(args[1])) and args[1].dim() == 2:
            self._add_product(name, args[0], args[1].t(), len(args) > 2 and args[2] is not None)
            return _empty(args[0], *args[0].shape[:-1], args[1].shape[0])
        if operator is aten.scaled_dot_product_attention:
            query, key, value = args[:3]
            mask, causal = args[3] if len(args) > 3 else None, len(args) > 5 and args[5]
            self._add_attention(query, key, value, mask, causal, {})
            return _empty(query, *query.shape[:-1], value.shape[-1])
        if func is aten.lstm.input:  # cuDNN runs it whole. Decomposed, it would be a product for each step.
            sequence, states, bidirectional = args[0], args[1], args[7]
            output = _empty(sequence, *sequence.shape[:-1], states[0].shape[-1] * (1 + bidirectional))
            return output, *(_empty(state, *state.shape) for state in states)
        if operator in _PRODUCTS:
            return self._replace_product(operator, *args[_PRODUCTS[operator] :][:2])
        if operator is aten._softmax and tuple(args[0].shape[-2:]) == self._scores:
            self._calls.append(Call({"name": self._running[-1], "unlisted": True}))
            self._scores = ()
        return None

    def note(self, inputs: list[Tensor], result: Any) -> None:
        """What is computed from weights alone, such as a cast or a copy, is a weight too."""
        if all(map(self._name_of, inputs)):
            for made in tensors_in(result):
                self._alive.append(made)
                self._prepared[_storage(made)] = [str(self._name_of(max(inputs, key=Tensor.numel)))]

    def _replace_product(self, operator: Any, left: Tensor, right: Tensor) -> Tensor | None:
        if min(left.dim(), right.dim()) < 2:
            return None
        if name := self._name_of(right):
            rows, weight = left, right
        elif name := self._name_of(left):
            rows, weight = right.mT, left.mT
        else:
            self._scores = (left.shape[-2], right.shape[-1])
            return None
        if operator is aten.matmul and weight.dim() > 2:
            return None  # It comes again as a bmm.
        self._add_product(name, rows, weight, False)
        batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        return _empty(rows, *batch, left.shape[-2], right.shape[-1])

    def _add_product(self, name: str, rows: Tensor, weight: Tensor, bias: bool) -> None:
        """`weight` is [K, N], or [batch, K, N]."""
        k, n = weight.shape[-2:]
        if rows.shape[-1] != k:
            raise ValueError(f"{name} takes {k} features, and got {rows.shape[-1]}")
        parameter = self._parameters[name]
        batch = 1 if weight.dim() == 2 or weight.stride(0) == 0 else weight.shape[0]
        count = math.prod(rows.shape[:-1]) // batch
        biases = re.sub("weight$", "bias", name) if name.endswith("weight") else name + "_bias"
        facts = {
            "name": weight_name(name),
            "n": n,
            "k": k,
            "batch": batch,
            "bias": bias or (biases in self._parameters and self._parameters[biases].shape[-1] == n),
            "transposed": weight.stride(-2) != 1 and k > 1,
        }
        groups = 0
        if expert := _LISTED_EXPERT.search(name):
            groups = len(list(self._model.get_submodule(name[: expert.start()]).children()))
        elif "expert" in name and batch == 1 and parameter.numel() > n * k:
            groups = parameter.numel() // (n * k)
        self._alive.append(rows)
        facts["input"] = self._inputs.setdefault(
            (_storage(rows), rows.storage_offset(), count), self._products
        )
        if groups > 1:
            self._add_expert({**facts, "groups": groups}, (name, weight.storage_offset()), count)
        elif count > 0:
            self._calls.append(Call({**facts, "groups": 0}, {"rows": count}))
            self._products += 1

    def _add_expert(self, facts: dict[str, Any], expert: object, rows: int) -> None:
        """All experts of a layer make one call, until one of them runs again."""
        call, seen = self._experts.get(facts["name"], (None, set()))
        if call is None or expert in seen:
            call, seen = self._experts[facts["name"]] = Call(facts, {"rows": 0}), set()
            self._calls.append(call)
        seen.add(expert)
        call.sizes["rows"] += rows

    def _attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        *_: object,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """Stands in for transformers' attention, which gets the keys before their heads are repeated."""
        causal = options.get("is_causal") or getattr(module, "is_causal", False)
        # Some models show a window, or chunks, only in a mask, which an input this short does not fill.
        config, block = getattr(module, "config", None), getattr(module, "layer_idx", None)
        kinds: dict[object, str] = dict(enumerate(getattr(config, "layer_types", None) or ()))
        kind = kinds.get(block)
        if kind == "sliding_attention" and "sliding_window" not in options:
            options["sliding_window"] = getattr(config, "sliding_window", None)
        options["chunks"] = kind == "chunked_attention" or None
        self._add_attention(query, key, value, attention_mask, causal, options)
        *batch, heads, queries, _size = query.shape
        weights = _empty(query, *batch, heads, queries, key.shape[-2])
        return _empty(query, *batch, queries, heads, value.shape[-1]), weights

    def _add_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool, options: dict[str, Any]
    ) -> None:
        is_bias = isinstance(mask, Tensor) and mask.is_meta
        if isinstance(mask, Tensor) and not is_bias and mask.dim() > 1 and min(mask.shape[-2:]) > 1:
            visible = (mask if mask.dtype == torch.bool else mask > -1e3).reshape(-1, *mask.shape[-2:])[0]
            causal = bool(visible[-1, -1] and not visible[-2, -1])
        extras = {
            "soft-capped logits": options.get("softcap"),
            "chunks": options.get("chunks"),
            "sinks": options.get("s_aux"),
            "bias or selection of keys": mask if is_bias else options.get("position_bias"),
        }
        facts = {
            "name": self._running[-1],
            "heads": query.shape[-3] if query.dim() > 2 else 1,
            "kv_heads": key.shape[-3] if key.dim() > 2 else 1,
            "d": query.shape[-1],
            "value_d": value.shape[-1],
            "causal": bool(causal),
            "window": options.get("sliding_window") or 0,
            "extras": [extra for extra, given in extras.items() if given is not None],
        }
        sizes = {"batch": math.prod(query.shape[:-3]), "q": query.shape[-2], "kv": key.shape[-2]}
        self._calls.append(Call(facts, sizes))
