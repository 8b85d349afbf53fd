"""pack_weight on its own. The CPU and the GPU run the same code."""

import dataclasses
import pickle

import pytest
import torch
from checks import assert_exact
from packed_cases import VARIANTS, random_case

import tilehound


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


def bits(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_packed_weight_gives_back_its_values_and_its_sources(place, variant):
    given, weight = random_case(variant, (2, 32, 192) if variant == "lossless" else (2, 19, 480), place)
    packed = tilehound.pack_weight(**given)
    assert packed.shape == weight.shape
    assert packed.nbytes < 2 * weight.numel() or variant != "lossless"
    assert_exact(packed.unpack(torch.float64), weight)
    assert packed.unpack().dtype == torch.bfloat16
    sources = pickle.loads(pickle.dumps(packed)).sources()._asdict()
    for name, value in sources.items():
        if name == "w" and variant == "2:4":
            assert torch.equal(value, given["w"])  # A zero may lose its sign.
        elif isinstance(value, torch.Tensor):
            assert value.shape == given[name].shape
            assert torch.equal(bits(value), bits(given[name]))
        else:
            assert value == given.get(name)


@pytest.mark.parametrize(
    "columns", [slice(None), slice(128, 256), slice(0, 40)], ids=["whole", "half", "few"]
)
def test_activation_order_whole_and_split_along_k(place, columns):
    given, weight = random_case("int4 64 zeros", (16, 256), place)
    shuffled = torch.randperm(256, device=place)[columns]
    given |= {"w": given["w"][:, shuffled], "g_idx": (shuffled // 64).int()}
    packed = tilehound.pack_weight(**given)
    assert_exact(packed.unpack(torch.float64), weight[:, shuffled])
    sources = packed.sources()._asdict()
    assert all(torch.equal(sources[name], given[name]) for name in ("w", "scales", "zeros", "g_idx"))


def test_a_g_idx_that_is_in_order_needs_no_gather():
    given, _ = random_case("int4", (16, 320), "cpu")
    packed = tilehound.pack_weight(**given, g_idx=torch.arange(320) // 128)
    assert packed.order is None
    assert torch.equal(packed.data, tilehound.pack_weight(**given).data)


def test_lossless_keeps_every_bit_in_under_78_percent(place):
    w = (0.02 * torch.randn(64, 512, device=place)).bfloat16()
    odd = torch.tensor([0x7FC1, -1, 0x7F80, -128, 1, -32767, 0x7F, -32768, 0, 0x7F7F], dtype=torch.int16)
    w.view(torch.int16)[3, 60:70] = odd.to(place)
    w.view(torch.int16)[40:50, 511] = odd.to(place)
    w[7] = 0
    packed = tilehound.pack_weight(w, "lossless")
    assert packed.nbytes <= 0.78 * w.nbytes
    assert torch.equal(bits(packed.unpack()), bits(w))


def test_a_weight_that_will_not_shrink_stays_dense(place):
    w = (torch.randperm(65536, device=place) - 32768).short()[:4096].view(torch.bfloat16).view(16, 256)
    packed = tilehound.pack_weight(w, "lossless")
    assert packed.is_dense
    assert packed.data.data_ptr() == w.data_ptr()
    assert torch.equal(bits(packed.unpack()), bits(w))


def with_value(tensor, place, value):
    changed = tensor.clone()
    (changed.view(torch.uint8) if changed.dtype.itemsize == 1 else changed)[place] = value
    return changed


@pytest.mark.parametrize(
    ("variant", "name", "change", "message"),
    [
        (
            "int4",
            "w",
            lambda w: with_value(with_value(w, (17, 1), 99), (3, 200), 16),
            r"code at \[3, 200\] is above 15",
        ),
        ("int4", "w", lambda w: w.int(), "w is torch.int32"),
        ("int4", "w", lambda w: w[0], r"w is \(256,\)"),
        ("int4", "format", lambda _: "int3", "format is 'int3'"),
        ("int4", "scales", lambda _: None, "int4 needs scales"),
        ("int4", "scales", lambda s: s.float(), "scales is torch.float32"),
        ("int4", "scales", lambda s: s[1:], r"scales is \(19, 2\); expected \(20, 2\)"),
        ("int4", "scales", lambda s: s.repeat(1, 8), "16 groups for a K of 256"),
        ("int4", "scales", lambda s: with_value(s, (5, 1), torch.inf), r"scale at \[5, 1\] is not finite"),
        ("int4 32 zeros", "zeros", lambda z: with_value(z, (2, 7), 16), r"zero point at \[2, 7\]"),
        (
            "int4 32 zeros",
            "zeros",
            lambda z: with_value(z.float(), (2, 7), 1.5),
            r"zero point at \[2, 7\] is 1.5",
        ),
        ("int4 32 zeros", "g_idx", lambda _: torch.arange(256) // 16, r"g_idx\[128\] is 8"),
        ("mxfp4", "zeros", lambda _: torch.zeros(1), "zeros is given, but mxfp4 has none"),
        ("mxfp4", "scales", lambda s: s[:, :4], r"expected \(20, 8\)"),
        (
            "nvfp4",
            "scales",
            lambda s: with_value(s, (19, 15), 0x7F),
            r"scale at \[19, 15\] is negative or NaN",
        ),
        ("nvfp4", "global_scale", lambda _: float("nan"), r"scale of row \[0\] is not finite"),
        ("fp8", "w", lambda w: with_value(w, (4, 9), 0xFF), r"code at \[4, 9\] is not finite"),
        ("2:4", "w", lambda w: with_value(with_value(w, (6, slice(8, 11)), 1), 18, 1), r"not 2:4.*\[6, 8\]"),
    ],
)
def test_an_error_names_what_is_wrong(place, variant, name, change, message):
    given, _ = random_case(variant, (20, 256), place)
    changed = change(given.get(name))
    given[name] = changed.to(place) if isinstance(changed, torch.Tensor) else changed
    with pytest.raises(ValueError, match=message):
        tilehound.pack_weight(**given)


def test_stored_bytes_must_fit_their_layout():
    packed = tilehound.pack_weight(**random_case("int4", (16, 128), "cpu")[0])
    with pytest.raises(ValueError, match="at least 1152 bytes"):
        dataclasses.replace(packed, data=packed.data[:1000])
    with pytest.raises(ValueError, match="layout 99 is unknown"):
        dataclasses.replace(packed, layout=99)
