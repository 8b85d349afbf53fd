"""The layer and the routing of moe.h, token by token in float64, as references and as simulated kernels."""

import ctypes

import torch
from checks import plain_activation

from tilehound import _packed_layouts


def plain_moe(x, gate_up, down, ids, weights, activation="swiglu", **options):
    def project(vector, name, weight, expert):
        matrix, scales, bias = (
            weight[expert].double(),
            options.get(f"{name}_scales"),
            options.get(f"{name}_bias"),
        )
        if scales is not None:
            matrix = matrix * torch.kron(scales[expert].double(), matrix.new_ones(128, 128))
        return vector @ matrix.T + (0 if bias is None else bias[expert].double())

    def activate(product):
        if activation == "relu2":
            return plain_activation(product, "relu") ** 2
        gate, up = (product[:, ::2], product[:, 1::2]) if options.get("interleaved") else product.chunk(2, 1)
        limit, scale = options.get("limit") or torch.inf, options.get("gate_scale") or 1
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + options.get("up_offset", 0)
        return plain_activation(torch.cat([scale * gate, up], 1), activation) / scale

    y = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(gate_up)):
        tokens, slots = (ids == expert).nonzero().T
        inner = activate(project(x[tokens].double(), "gate_up", gate_up, expert))
        y = y.index_add(
            0, tokens, project(inner, "down", down, expert) * weights[tokens, slots, None].double()
        )
    return y


def plain_route(logits, top, sigmoid, renormalise, scale, bias, groups, top_groups, group_top):
    ids, weights = [], []
    for row in logits.double().cpu():
        scores = 1 / (1 + torch.exp(-row)) if sigmoid else row.exp() / row.exp().sum()
        merits, size = (scores if bias is None else scores + bias.cpu()).tolist(), len(row) // groups
        of_groups = [sum(sorted(merits[at : at + size])[-group_top:]) for at in range(0, len(row), size)]
        kept = sorted(range(groups), key=lambda group: -of_groups[group])[:top_groups]
        ids.append(sorted((e for e in range(len(row)) if e // size in kept), key=lambda e: -merits[e])[:top])
        weights.append(scale * scores[ids[-1]] / (scores[ids[-1]].sum() if renormalise else 1))
    return torch.tensor(ids), torch.stack(weights)


def _pairs(call, view):
    shape, dtype = (call["tokens"], call["top"]), torch.int64 if call["wide_ids"] else torch.int32
    memory = (ctypes.c_uint8 * (shape[0] * shape[1] * dtype.itemsize)).from_address(call["expert_ids"])
    weights = view(call["weight_type"] or 3, call["expert_weights"], shape, (shape[1], 1))
    return torch.frombuffer(memory, dtype=dtype).view(shape), weights


def unpack(call, name, n, k, view):
    form = _packed_layouts.Form(
        call["packed"], (call["experts"], n, k), view(call["type"], call["x"], (1,), (1,)).dtype
    )
    memory = (ctypes.c_uint8 * (call["experts"] * _packed_layouts.matrix_bytes(form))).from_address(
        call[name]
    )
    return _packed_layouts.expand(form, torch.frombuffer(memory, dtype=torch.uint8), torch.float64)


def evaluate_moe(call, view):
    tokens, experts, hidden, inner = (call[each] for each in ("tokens", "experts", "hidden", "intermediate"))
    options = {name: call[name] for name in ("interleaved", "limit", "gate_scale", "up_offset")}

    def weight(name, n, k):
        rows, columns = (k, n) if call["transposed"] else (n, k)
        row_stride = call[f"{name}.row_stride"] or columns
        strides = (call[f"{name}.expert_stride"] or rows * row_stride, row_stride, 1)
        if address := call[f"{name}_bias"]:
            options[f"{name}_bias"] = view(call["type"], address, (experts, n), (n, 1))
        if address := call[f"{name}_scales"]:
            options[f"{name}_scales"] = view(3, address, (experts * n * k // 128**2,), (1,)).view(
                experts, n // 128, -1
            )
        if call["packed"]:
            return unpack(call, name, n, k, view)
        stored = view(5 if call["format"] else call["type"], call[name], (experts, rows, columns), strides)
        return stored.mT if call["transposed"] else stored

    activation = ("swiglu", "geglu", "geglu_tanh", "relu2")[call["activation"]]
    both = (
        weight("gate_up", inner * (1 if activation == "relu2" else 2), hidden),
        weight("down", hidden, inner),
    )
    x = view(call["type"], call["x"], (tokens, hidden), (call["x_stride"] or hidden, 1))
    y = view(call["type"], call["y"], (tokens, hidden), (hidden, 1))
    y.copy_(plain_moe(x, *both, *_pairs(call, view), activation, **options))


def evaluate_route(call, view):
    shape, groups = (call["tokens"], call["experts"]), call["groups"] or 1
    logits = view(call["type"], call["logits"], shape, (call["logits_stride"] or shape[1], 1))
    bias = view(3, call["bias"], shape[1:], (1,)) if call["bias"] else None
    options = call["scale"] or 1, bias, groups, call["top_groups"] or groups, call["group_top"] or 1
    results = plain_route(logits, call["top"], call["sigmoid"], call["renormalise"], *options)
    for output, result in zip(_pairs(call, view), results, strict=True):
        output.copy_(result)
