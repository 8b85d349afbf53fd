import math

import pytest
import torch
from checks import counting
from simulated_moe import plain_route

import tilehound

ROUTERS = {
    "mixtral": (8, 2, {}),
    "qwen": (60, 4, {"renormalise": False}),
    "widest": (512, 32, {"scoring": "sigmoid"}),
    "deepseek_v2": (160, 6, {"groups": 8, "top_groups": 3, "renormalise": False, "scale": 16.0}),
    "deepseek_v3": (
        256,
        8,
        {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "group_top": 2, "scale": 2.5},
    ),
}


@pytest.mark.parametrize("by_kernel", [True, False])
@pytest.mark.parametrize("router", ROUTERS)
def test_each_router_gives_the_formula(device, router, by_kernel):
    experts, top, options = ROUTERS[router]
    logits = torch.randn(9, experts + 3, device=device)[:, 3:].requires_grad_(not by_kernel)
    bias = torch.randn(experts, device=device) / 8 if router == "deepseek_v3" else None
    with counting(**{"own" if by_kernel else "fallback": 1}):
        ids, weights = tilehound.route(logits, top, bias=bias, **options)
    expected_ids, expected_weights = plain_route(
        *(logits, top, "scoring" in options, options.get("renormalise", True), options.get("scale", 1), bias),
        *(options.get(name, 1) for name in ("groups", "top_groups", "group_top")),
    )
    assert (ids.dtype, weights.dtype, weights.requires_grad) == (torch.int32, torch.float32, not by_kernel)
    assert ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(weights.cpu(), expected_weights.float())


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_ties_go_to_the_lowest_id_and_nan_comes_last(request, where):
    rows = [[0, -0.0, 0, 0], [1, math.nan, -math.inf, 2], [math.nan] * 4, [-200, 300, -100, -150]]
    logits = torch.tensor(
        rows, dtype=torch.bfloat16, device=request.getfixturevalue(where) if where == "cuda" else where
    )
    ids, weights = tilehound.route(logits, 3, dtype=torch.bfloat16, id_dtype=torch.int64)
    assert ids.tolist() == [[0, 1, 2], [3, 0, 2], [0, 1, 2], [1, 2, 3]]
    assert (ids.dtype, weights.dtype, weights[3].tolist()) == (torch.int64, torch.bfloat16, [1, 0, 0])


@pytest.mark.parametrize(
    ("top", "options", "message"),
    [
        (9, {}, "top is 9; expected 1 to 8"),
        (3, {"groups": 4, "top_groups": 1}, "top is 3; expected 1 to 2"),
        (2, {"groups": 3}, "groups is 3; expected a divisor of the 8 experts"),
        (2, {"scoring": "tanh"}, "scoring is 'tanh'"),
        (2, {"bias": torch.zeros(7)}, r"bias is \(7,\)"),
    ],
)
def test_an_impossible_choice_names_its_fault(simulated, top, options, message):
    with pytest.raises(ValueError, match=message):
        tilehound.route(torch.randn(2, 8), top, **options)
