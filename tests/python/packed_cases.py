"""Random weights in each packed format, with what they stand for by the formats' own definitions."""

import torch

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
VARIANTS = (
    "int4", "int4 32 zeros", "int4 64", "int4 96 zeros", "int4 row zeros", "mxfp4", "mxfp4 wide",
    "nvfp4", "fp8", "fp8 e5m2", "fp8 block", "lossless", "2:4",
)  # fmt: skip


def two_of_four(w):
    kept = torch.rand(*w.shape[:-1], w.shape[-1] // 4, 4, device=w.device).argsort(-1) < 2
    return w * (kept & (torch.rand(kept.shape, device=w.device) < 0.9)).flatten(-2)


def random_case(variant, shape, device, dtype=torch.bfloat16):
    """The arguments of pack_weight, and the weight in float64."""
    name, *words = variant.split()
    *rows, k = shape

    def draw(top, *size):
        return torch.randint(top, size, device=device, dtype=torch.uint8)

    def uniform(*size):
        return 0.5 + torch.rand(size, device=device)

    def spread(values, group):
        return values.double()[..., torch.arange(k) // group]

    codes = draw(16, *shape)
    if name == "int4":
        group = k if "row" in words else int(words[0]) if words else 128
        scales = (uniform(*rows, -(-k // group)) / 8).to(dtype)
        zeros = draw(16, *scales.shape) if "zeros" in words else None
        weight = (codes.double() - (8 if zeros is None else spread(zeros, group))) * spread(scales, group)
        return {"w": codes, "format": name, "scales": scales, "zeros": zeros}, weight
    values = torch.tensor(FP4, device=device).double()[codes.long()]
    if name == "mxfp4":
        scales = (126 if "wide" in words else 122) + draw(7, *rows, -(-k // 32))
        return {"w": codes, "format": name, "scales": scales}, values * torch.exp2(spread(scales, 32) - 127)
    if name == "nvfp4":
        scales = draw(0x7F, *rows, -(-k // 16)).view(torch.float8_e4m3fn)
        given = {
            "w": codes,
            "format": name,
            "scales": scales,
            "global_scale": torch.tensor(3 / 1024, device=device),
        }
        return given, values * spread(scales, 16) * 3 / 1024
    w = torch.randn(shape, device=device)
    if name == "fp8":
        w = (w * w.abs() * 8).to(torch.float8_e5m2 if "e5m2" in words else torch.float8_e4m3fn)
        if "block" not in words:
            scales = uniform(*rows) / 16
            return {"w": w, "format": name, "scales": scales}, w.double() * scales.double().unsqueeze(-1)
        scales = (uniform(*rows[:-1], -(-rows[-1] // 128), -(-k // 128)) / 16).bfloat16().float()
        weight = w.double() * spread(scales, 128)[..., torch.arange(rows[-1]) // 128, :]
        return {"w": w, "format": name, "scales": scales}, weight
    if name == "lossless":
        w[..., 0, :9] *= 2.0**-30  # More than a tile holds by itself.
        w[..., -1, -1] = 0
    w = (w if name == "lossless" else two_of_four(w)).to(dtype)
    return {"w": w, "format": name}, w.double()
