"""PyTorch's own samples of its operators, through tilehound's functions."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import tilehound

# With the fewest of its samples that must run on own kernels. The others are empty, or have a mask, dropout,
# a weight that is no matrix, or a head size that no kernel has.
FUNCTIONS = {
    "mm": (tilehound.matmul, 1),
    "bmm": (tilehound.matmul, 1),
    "matmul": (tilehound.matmul, 12),
    "addmm": (tilehound.addmm, 4),
    "nn.functional.linear": (tilehound.linear, 14),
    "nn.functional.scaled_dot_product_attention": (tilehound.scaled_dot_product_attention, 8),
}


def widened(value):
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_samples_give_pytorchs_results(device, name, dtype, contiguous):
    function, least_own = FUNCTIONS[name]
    [info] = [each for each in op_db if each.name == name and not each.variant_test_name]
    samples = list(info.sample_inputs(device, dtype))
    own = tilehound.stats()["own"]
    for dense in samples:
        sample = dense if contiguous else dense.noncontiguous()
        arguments, options = (sample.input, *sample.args), sample.kwargs
        torch.manual_seed(0)
        result = function(*arguments, **options)
        torch.manual_seed(0)
        stock = getattr(torch.nn.functional if "." in name else torch, name.split(".")[-1])
        expected = stock(*arguments, **options)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if options.get("dropout_p") or result.numel() == 0:
            torch.testing.assert_close(result, expected)
            continue
        exact = stock(*map(widened, arguments), **{key: widened(value) for key, value in options.items()})
        rounding = torch.finfo(dtype).eps * exact.abs().max()
        assert (result - exact).abs().max() <= 2 * (expected - exact).abs().max() + rounding, sample
    own = tilehound.stats()["own"] - own
    print(f"{name}: {own} of {len(samples)} on own kernels")
    assert own >= least_own
