"""Inputs to try on a model, made from the names of its arguments and the sizes in its config.

Each is only a proposal: the model refuses those of the wrong form.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

IMAGE_SIDE = 224
PROMPT_TOKENS = 512

# The names under which models take the layout of an image's patches.
_GRIDS = ("grid_thw", "image_grid_thw")
_SIDES = ("spatial_shapes", "image_grid_hw", "target_sizes")
_PLACES = ("image_position_ids", "pixel_position_ids")

Arguments = dict[str, Any]
Shape = tuple[int, ...]  # -1 stands for the length that varies.


@dataclass(frozen=True)
class Proposal:
    """`make` takes a length in tokens, or else a number of whole inputs, such as images."""

    kind: str  # Proposals of one kind are alternatives.
    make: Callable[[int], Arguments]
    unit: str = "tokens"  # "tokens"; "frames", which the model turns into tokens; or "inputs".
    assumption: str = ""


def _floats(shape: Shape, length: int = 0) -> Tensor:
    # Not zeros, which a model may take for padding.
    return torch.full([length if size < 0 else size for size in shape], 0.5)


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.long)


class Settings:
    """A config, of which the sections that are named are searched first."""

    def __init__(self, config: Mapping[str, Any], *sections: str) -> None:
        def walk(part: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
            for name, inner in part.items():
                if isinstance(inner, Mapping) and any(section in str(name) for section in sections):
                    yield from walk(inner)
            yield part

        self._parts = list(walk(config))

    def __call__(self, *names: str, otherwise: Any = None) -> Any:
        return next((part[name] for part in self._parts for name in names if part.get(name)), otherwise)

    def pair(self, *names: str) -> tuple[int, int] | None:
        value = self(*names)
        if isinstance(value, Mapping):
            value = list(value.values())
        if isinstance(value, list | tuple):
            return value[max(-2, -len(value))], value[-1]
        return (value, value) if value else None


def _text(config: Mapping[str, Any], names: Collection[str]) -> Iterator[Proposal]:
    setting = Settings(config, "text", "decoder")
    end = setting("eos_token_id", otherwise=7)

    def make(length: int) -> Arguments:
        ids = 7 * _ones(1, length)
        ids[:, -1] = end[0] if isinstance(end, list) else end  # A classifier may look for it.
        ones = _ones(1, length)
        text = (
            {"input_ids": ids, "attention_mask": ones, "bbox": _ones(1, length, 4)}
            if "input_ids" in names
            else {}
        )
        return {**text, "decoder_input_ids": ids, "qformer_input_ids": ids}

    if "input_ids" in names or "decoder_input_ids" in names:
        yield Proposal("text", make)


def _images(config: Mapping[str, Any], names: Collection[str], widths: list[int]) -> Iterator[Proposal]:
    name = next(
        (name for name in ("pixel_values", "pixel_values_videos", "flattened_patches") if name in names), ""
    )
    if not name and "grid_thw" not in names:
        return
    name = name or "hidden_states"
    setting = Settings(config, "vision", "backbone", "encoder", "visual")
    channels = setting("num_channels", "in_channels", "in_chans", otherwise=3)
    stated = setting.pair("image_size", "img_size", "crop_size")
    sides = stated or (IMAGE_SIDE, IMAGE_SIDE)
    patch = setting.pair("patch_size") or (16, 16)
    frames = setting("num_frames", "frames_per_clip", otherwise=1)

    def patches(shape: Shape, size: int) -> Arguments:
        rows, columns = 3 * size // 4, 12  # Models merge two or three patches to a side.
        grid = torch.tensor([[1, rows, columns]])
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))[None]
        return {
            name: _floats(shape, rows * columns),
            **dict.fromkeys(_GRIDS, grid),
            **dict.fromkeys(_SIDES, grid[:, 1:]),
            **dict.fromkeys(_PLACES, places),
            "pixel_attention_mask": _ones(1, rows * columns),
            "merge_sizes": torch.tensor([2]),
        }

    def whole(shape: Shape, count: int) -> Arguments:
        return {name: _floats((count, *shape, *sides)), "image_sizes": torch.tensor([sides] * count)}

    area = channels * math.prod(patch)
    if {*_GRIDS, *_SIDES, *_PLACES} & set(names):
        volume = area * setting("temporal_patch_size", otherwise=1)
        for shape in [(-1, volume), (1, -1, area), (-1, channels, *patch), (1, -1, channels, *patch)]:
            yield Proposal("image", partial(patches, shape), "frames")
    assumption = "" if stated else f"its config has no image size, so {IMAGE_SIDE} by {IMAGE_SIDE} is assumed"
    videos: list[Shape] = [(frames, channels), (channels, frames)]
    for form in [*videos * (frames > 1), (channels,), *videos * (frames == 1), (2, channels), (3, channels)]:
        yield Proposal("image", partial(whole, form), "inputs", assumption)
    for width in [*widths, area + 2]:  # Some patches begin with their row and column.
        for shape in [(1, -1, width), (-1, width)]:
            yield Proposal("image", partial(patches, shape), "frames")


def _sounds(config: Mapping[str, Any], names: Collection[str], widths: list[int]) -> Iterator[Proposal]:
    name = next((name for name in ("input_features", "input_values", "inputs") if name in names), "")
    if not name:
        return
    setting = Settings(config, "audio", "encoder", "speech")
    bins = setting("num_mel_bins", "input_feat_per_channel", "input_dim", "feature_size", otherwise=80)

    def clips(shape: Shape, length: int, count: int) -> Arguments:
        masks = dict.fromkeys(["input_features_mask", "feature_attention_mask"], _ones(count, length))
        return {name: _floats((count, *shape), length), **masks}

    def clip(shape: Shape, scale: int, size: int) -> Arguments:
        return clips(shape, scale * size, 1)

    if fixed := 2 * setting("max_source_positions", otherwise=0):  # Whisper's kind takes no other length.
        yield Proposal("sound", partial(clips, (bins, -1), fixed), "inputs")
    if fixed := setting("max_length"):
        yield Proposal("sound", partial(clips, (-1, bins), fixed), "inputs")
    if name != "input_features":
        for samples in [(-1,), (setting("audio_channels", otherwise=1), -1)]:
            yield Proposal("sound", partial(clip, samples, 1920), "frames")
    for width in dict.fromkeys([bins, *widths, 128]):
        for shape in [(-1, width), (width, -1), (1, -1, width)]:
            yield Proposal("sound", partial(clip, shape, 50), "frames")


def _latents(config: Mapping[str, Any], names: Collection[str]) -> Iterator[Proposal]:
    """For diffusers, whose models take a noisy sample, a time step and a prompt's embedding."""
    setting = Settings(config)
    channels = setting("in_channels", otherwise=4)
    prompt = 77 if "sample" in names else setting("max_text_seq_length", otherwise=PROMPT_TOKENS)
    width = setting(
        "joint_attention_dim", "text_dim", "text_embed_dim", "caption_channels", "cross_attention_dim"
    )
    axes = len(setting("axes_dims_rope", otherwise=[]))

    def make(shape: Shape, length: int) -> Arguments:
        conditions = {"text_embeds": _floats((1, 1280)), "time_ids": _floats((1, 6))}  # SDXL's.
        return {
            **dict.fromkeys(["hidden_states", "sample"], _floats((1, *shape), length)),
            **dict.fromkeys(["timestep", "class_labels"], _ones(1)),
            "guidance": _ones(1) if setting("guidance_embeds") else None,
            "encoder_hidden_states": _floats((1, prompt, width)) if width else None,
            "encoder_attention_mask": _ones(1, prompt),
            "pooled_projections": _floats((1, setting("pooled_projection_dim", otherwise=1))),
            "img_ids": torch.zeros(length, axes),
            "txt_ids": torch.zeros(prompt, axes),
            **{"num_frames": 1, "height": length // 4, "width": 4, "img_shapes": [[(1, length // 4, 4)]]},
            "added_cond_kwargs": {**conditions, "resolution": None, "aspect_ratio": None},
        }

    assumption = f"its prompt is assumed to have {prompt} tokens" if width else ""
    for shape in [(-1, channels), (channels, -1, 16), (channels, 1, -1, 16), (1, channels, -1, 16)]:
        yield Proposal("latent", partial(make, shape), "frames", assumption)


def _together(text: Proposal, other: Proposal) -> Proposal:
    """The text's length varies, beside one image or sound."""
    size = 1 if other.unit == "inputs" else 32
    return Proposal(
        "text+" + other.kind, lambda length: other.make(size) | text.make(length), "tokens", other.assumption
    )


def proposals(config: Mapping[str, Any], names: Collection[str], widths: list[int]) -> Iterator[Proposal]:
    """For a function with arguments of these names, whose first layer may have one of these widths."""
    if "_class_name" in config or "_use_default_values" in config:
        yield from _latents(config, names)
        return
    texts = list(_text(config, names))
    others = [*_images(config, names, widths), *_sounds(config, names, widths)]
    yield from texts + others
    yield from itertools.starmap(_together, itertools.product(texts, others))
