"""FP8 products that quantise their activations."""

import pytest
import torch
from checks import assert_exact, counting, whole_numbers
from torch import Tensor

import tilehound

E4M3 = torch.float8_e4m3fn


def weight(*groups: int, n: int, k: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """`b`, its scales, and the matrix that they stand for."""
    b = whole_numbers(*groups, n, k, device=device, dtype=E4M3).mT
    scales = 2.0 ** torch.randint(-1, 1, (*groups, k // 128, n // 128), device=device)
    return b, scales, b.double() * scales.repeat_interleave(128, -1).repeat_interleave(128, -2)


def sevens(m: int, k: int, dtype: torch.dtype, device: str) -> Tensor:
    """Each block's largest is 7 times a power of two, so quantising loses nothing. One block is all zeros."""
    blocks = torch.randint(-1, 2, (m, k // 128, 128), device=device) * 7.0
    blocks[0, 0] = 0
    return (blocks * 2.0 ** torch.randint(-3, 1, (m, k // 128, 1), device=device)).flatten(1).to(dtype)


@pytest.mark.parametrize(("m", "dtype"), [(3, torch.bfloat16), (301, torch.float16)])
def test_rows_that_fp8_holds_give_the_exact_product(device: str, m: int, dtype: torch.dtype) -> None:
    a = sevens(m, 768, dtype, device)[:, :640]
    b, scales, dense = weight(n=256, k=640, device=device)
    with counting(own=1):
        assert_exact(tilehound.scaled_matmul(a, b, None, scales, out_dtype=dtype), a.double() @ dense)


def test_each_group_multiplies_its_own_rows(device: str) -> None:
    a = sevens(40, 256, torch.bfloat16, device)
    b, scales, dense = weight(3, n=128, k=256, device=device)
    with counting(own=1):
        result = tilehound.grouped_matmul(
            a, b, torch.tensor([13, 13, 40], device=device).int(), scale_b=scales
        )
    assert_exact(result, torch.cat([a[:13].double() @ dense[0], a[13:].double() @ dense[2]]))


@pytest.mark.parametrize("m", [3, 301])
def test_elements_round_to_nearest_even_and_a_nan_stays_in_its_row(device: str, m: int) -> None:
    a = torch.zeros(m, 128, device=device, dtype=torch.bfloat16)
    a[:, :6] = torch.tensor([-448, 17, 19, 17.5, 2**-10, 3 * 2**-10])
    a[1] *= 2**20
    a[2, 9] = torch.nan
    identity = torch.eye(128, device=device).to(E4M3).T
    result = tilehound.scaled_matmul(a, identity, None, torch.ones(1, 1, device=device))
    expected = [-448, 16, 20, 18, 0, 2**-8]
    assert result[0, :6].tolist() == expected == (result[1, :6] / 2**20).tolist()
    assert result.isnan().any(1).nonzero().tolist() == [[2]]


def test_mistakes_are_named(device: str) -> None:
    a = sevens(4, 256, torch.float16, device)
    b, scales, _ = weight(n=128, k=256, device=device)
    with pytest.raises(ValueError, match=r"the result torch\.bfloat16; without scale_a"):
        tilehound.scaled_matmul(a, b, None, scales)
    with pytest.raises(ValueError, match="K is 144"):
        tilehound.scaled_matmul(a[:, :144], b[:144], None, scales, out_dtype=a.dtype)
    with pytest.raises(ValueError, match="a scale for each square"):
        tilehound.scaled_matmul(a, b, None, scales[0], out_dtype=a.dtype)
