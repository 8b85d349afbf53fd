"""What tilehound/decode.h says that a step computes, from a call's fields and addresses alone."""

import ctypes
from collections import defaultdict

import torch
from torch.nn import functional

from tilehound import _native


def evaluate(call, view, unpacked):
    tokens, hidden, size, rotary = (call[each] for each in ("tokens", "hidden", "head_size", "rotary_size"))

    def dense(address, *shape, dtype=call["type"]):
        return view(dtype, address, shape, torch.empty(shape, device="meta").stride())

    def norm(x, weights):
        if not weights:
            return x
        scaled = x * (x.square().mean(-1, keepdim=True) + call["epsilon"]).rsqrt()
        return scaled * (dense(weights, x.shape[-1]).float() + call["norm_offset"])

    def scaled(weights, n, k):
        scaling = call["scaling"]
        shape = {_native.SCALING_TENSOR: (1, 1), _native.SCALING_ROW: (n, 1)}.get(
            scaling, (n // 128, k // 128)
        )
        factors = dense(scales[weights], *shape, dtype=_native.F32)
        codes = dense(weights, n, k, dtype=_native.E4M3).float().view(shape[0], -1, shape[1], k // shape[1])
        return (codes * factors[:, None, :, None]).view(n, k)

    def linear(x, weights, n, bias=0, is_packed=call["weight_format"]):
        if weights in scales:
            return x @ scaled(weights, n, len(x)).T + (dense(bias, n) if bias else 0)
        # Each strip has its square's scale, so a matrix may begin within a square.
        rows = 16 if call["weight_format"] == _native.PACKED_E4M3_BLOCKS else n
        form = {"b_format": call["weight_format"], "b_type": call["type"], "stride_b": 2 * rows * len(x)}
        shape = -(-n // rows), rows, len(x)
        matrix = unpacked(form, weights, shape).flatten(0, 1)[:n] if is_packed else dense(weights, n, len(x))
        return x @ matrix.float().T + (dense(bias, n) if bias else 0)

    def mlp(x, gate, up, down):
        gate, up = (linear(x, each, call["intermediate"]) for each in (gate, up))
        gate = functional.gelu(gate, approximate="tanh") if call["activation"] else functional.silu(gate)
        return linear(gate * up, down, hidden)

    def experts(x, layer):
        weights, ids = linear(x, layer["router"], call["experts"]).softmax(0).topk(call["top"])
        step, total = 2 * hidden * call["intermediate"], weights.sum() if call["renormalise"] else 1
        gates = [(layer["gate"] + 2 * step * each, layer["down"] + step * each) for each in ids.tolist()]
        return weights / total @ torch.stack([mlp(x, gate, gate + step, down) for gate, down in gates])

    def rotate(x, angles):
        first, second = x[:, :rotary].chunk(2, -1)
        cos, sin = (each * call["rotary_scale"] for each in (angles.cos(), angles.sin()))
        return torch.cat([first * cos - second * sin, second * cos + first * sin, x[:, rotary:]], -1)

    layers = [defaultdict(int, layer) for layer in call["layers"]]
    scales = {
        layer[name.removesuffix("_scales")]: address
        for layer in call["layers"]
        for name, address in layer.items()
        if name.endswith("_scales")
    }
    frequencies = dense(call["frequencies"], len(layers), rotary // 2, dtype=3)
    strides = (call["layer_stride"], call["sequence_stride"], call["head_stride"])
    if page_size := call["page_size"]:
        shape = (len(layers), call["pages"], call["kv_heads"], page_size, 2 * size)
        keys, values = view(call["type"], call["k_cache"], shape, (*strides, 2 * size, 1)).chunk(2, -1)
    else:
        shape = (len(layers), tokens, call["kv_heads"], call["capacity"], size)
        keys, values = (
            view(call["type"], call[name], shape, (*strides, size, 1)) for name in ("k_cache", "v_cache")
        )

    def with_new(cache, new, token, first, slot):
        """[head, key, element], from the first that the token sees."""
        if slot < 0:
            return new.unsqueeze(1)
        rows, at = torch.tensor([token]).repeat(slot + 1 - first), torch.arange(first, slot + 1)
        if page_size:
            row = call["page_table"] + 4 * token * call["page_table_stride"]
            pages = torch.tensor((ctypes.c_int32 * (slot // page_size + 1)).from_address(row)[:])
            rows, at = pages[at // page_size], at % page_size
        cache[rows[-1], :, at[-1]] = new
        return cache[rows, :, at].transpose(0, 1).float()

    for token, (first, slot, position) in enumerate(
        (ctypes.c_int32 * 3 * tokens).from_address(call["cursors"])
    ):
        h = dense(call["x"], tokens, hidden)[token].float()
        for number, layer in enumerate(layers):
            x = norm(h, layer["attention_norm"])
            q, k, v = (
                linear(x, layer[name], call[heads] * size, layer[f"{name}_bias"]).view(-1, size)
                for name, heads in (("q", "heads"), ("k", "kv_heads"), ("v", "kv_heads"))
            )
            q = rotate(norm(q, layer["q_norm"]), position * frequencies[number])
            k = rotate(norm(k, layer["k_norm"]), position * frequencies[number])
            seen = token, max(first, slot + 1 - layer["window"]) if layer["window"] else first, slot
            k, v = with_new(keys[number], k, *seen), with_new(values[number], v, *seen)
            logits = q.view(call["kv_heads"], -1, size) @ k.mT * call["scale"]
            if cap := call["softcap"]:
                logits = cap * torch.tanh(logits / cap)
            attended = (logits.softmax(-1) @ v).flatten()
            h = h + norm(linear(attended, layer["o"], hidden), layer["attention_output_norm"])

            x = norm(h, layer["mlp_norm"])
            made = experts(x, layer) if call["experts"] else mlp(x, layer["gate"], layer["up"], layer["down"])
            h = h + norm(made, layer["mlp_output_norm"])
        dense(call["y"], tokens, hidden)[token] = h
        if call["vocabulary"]:
            logits = linear(
                norm(h, call["final_norm"]), call["head"], call["vocabulary"], is_packed=call["packed_head"]
            )
            dense(call["logits"], tokens, call["vocabulary"])[token] = logits
