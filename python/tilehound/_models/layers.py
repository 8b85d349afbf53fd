"""A model's layers, as src/sources/traced_model.cpp reads them."""

import re
from typing import Any

from torch import nn

from . import Refusal, summary
from .passes import Search


def _split(name: str, plan: dict[str, object]) -> str:
    """How the model's own plan divides a layer between GPUs."""
    style = str(plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name), "")).lower()
    return "n" if "colwise" in style else "k" if "rowwise" in style else ""


def _as_built(name: str, layer: nn.Linear) -> dict[str, Any]:
    n, k = layer.weight.shape
    sizes = {"n": n, "k": k, "rows": [1, 0, 1], "batch": 1, "groups": 0}
    return {"name": name, **sizes, "bias": layer.bias is not None, "transposed": False, "input": -1}


def _remarks(search: Search) -> list[str]:
    remarks = [one.proposal.assumption for one in search.passes if one.proposal.assumption]
    if names := [name for one in search.passes for name in one.uneven]:
        remarks.append(f"the rows of {len(names)} layers, such as {names[0]}, only roughly follow the tokens")
    if names := search.unreached:
        remarks.append(
            f"no input was found for {len(names)} layers, such as {names[0]}, so each counts as one product "
            "on every token"
        )
    if names := [name for name in search.idle if name not in search.unreached]:
        remarks.append(f"a plain forward pass does not run {len(names)} layers, such as {names[0]}")
    return list(dict.fromkeys(remarks))


def describe(model: Any, search: Search) -> dict[str, Any]:
    calls = [call for one in search.passes for call in one.calls]
    layers = [call for call in calls if "n" in call]
    unreached = [_as_built(name, search.idle[name]) for name in search.unreached]
    weights = [sum(layer["n"] * layer["k"] for layer in some) for some in (layers, unreached)]
    if weights[1] > weights[0] or any(".experts." in name for name in search.idle):
        reason = summary(search.failures[0]) if search.failures else "they take some other input"
        raise Refusal(f"its main layers do not run on text, an image or a sound ({reason})")
    layers += unreached

    plan = getattr(model, "_tp_plan", None) or {}
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    modules = dict(model.named_modules())
    for layer, following in zip(layers, [*layers[1:], {}], strict=False):
        module = modules.get(layer["name"])
        is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        layer["quantizable"] = layer["groups"] > 0 or (is_linear and module is not head)
        layer["split"] = _split(layer["name"], plan)
        if layer["groups"] and plan:  # Each expert's width is divided, whatever the plan does with experts.
            layer["split"] = "n" if following.get("groups") else "k"
    generates = hasattr(model, "can_generate") and model.can_generate()
    unlisted = sum("unlisted" in call for call in calls)
    remark = f"{unlisted} attention calls are not listed: they are written out, or their number varies"
    return {
        "layers": layers,
        "attention": [call | {"decodes": call["causal"] and generates} for call in calls if "heads" in call],
        "attention_remark": remark if unlisted else "",
        "remarks": _remarks(search) if layers else ["it has no linear layer"],
    }
