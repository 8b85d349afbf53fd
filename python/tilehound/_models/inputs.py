"""Inputs to try on a model, made from the names of its arguments and the sizes in its config.

Each is only a proposal: the model refuses those of the wrong form.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

IMAGE_SIDE = 224
LENGTH = 8  # A length that varies is a multiple of this.
PROMPT_TOKENS = 512
REGIONS = 36

# The names under which models take the layout of an image's patches.
_GRIDS = ("grid_thw", "image_grid_thw")
_SIDES = ("spatial_shapes", "image_grid_hw", "target_sizes")
_PLACES = ("image_position_ids", "pixel_position_ids")
# What another model has computed.
_FEATURES = re.compile(r"latents|audio_mel|(\w+_)?(embeds|hidden_states)")

Arguments = dict[str, Any]
Names = Mapping[str, Parameter]
Shape = tuple[int, ...]  # -n stands for n times the length that varies.


@dataclass(frozen=True)
class Proposal:
    """`make` takes a length in tokens, or else a number of whole inputs, such as images."""

    kind: str  # Proposals of one kind are alternatives.
    make: Callable[[int], Arguments]
    unit: str = "tokens"  # "tokens"; "frames", which the model turns into tokens; or "inputs".
    assumption: str = ""


def _floats(shape: Shape, length: int = 0) -> Tensor:
    # Not zeros, which a model may take for padding.
    return torch.full([-size * length if size < 0 else size for size in shape], 0.5)


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.long)


def _required(names: Names) -> list[str]:
    return [name for name, one in names.items() if one.default is one.empty]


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


def _scale(setting: Settings, usual: int) -> int:
    """Samples or spectra to a unit of length, such that the model's strides leave none over."""
    factor = setting("subsampling_factor", otherwise=1)
    ratios = setting("downsampling_ratios", "upsampling_ratios", otherwise=[factor])
    return math.lcm(LENGTH * usual, math.prod(ratios)) // LENGTH


def _text(config: Mapping[str, Any], names: Names) -> Iterator[Proposal]:
    setting = Settings(config, "text", "decoder")
    end = Settings(config, "text")("eos_token_id", otherwise=7)

    def make(length: int) -> Arguments:
        ids = 7 * _ones(1, length)
        ids[:, -1] = end[0] if isinstance(end, list) else end  # A classifier may look for it.
        ones = _ones(1, length)
        text = (
            {"input_ids": ids, "attention_mask": ones, "bbox": _ones(1, length, 4)}
            if "input_ids" in names
            else {}
        )
        return {
            **text,
            **dict.fromkeys(["decoder_input_ids", "qformer_input_ids"], ids),
            "lang_ids": 0 * _ones(1),
            "visual_feats": _floats((1, REGIONS, setting("visual_feat_dim", otherwise=1))),
            "visual_pos": _floats((1, REGIONS, setting("visual_pos_dim", otherwise=1))),
        }

    def codes(channels: int, length: int) -> Arguments:
        name = "decoder_input_ids" if "decoder_input_ids" in names else "input_ids"
        return make(length) | {"input_ids": _ones(1, length), name: _ones(1, length, channels)}

    if not {"input_ids", "decoder_input_ids", "qformer_input_ids"} & set(names):
        return
    assumption = f"an image is assumed to have {REGIONS} regions" if "visual_feats" in names else ""
    yield Proposal("text", make, "tokens", assumption)
    if books := setting("num_codebooks", "num_channels"):  # A token of speech has a code from each book.
        for channels in (books, books + 1):  # It may have a word too.
            yield Proposal("text", partial(codes, channels))


def _images(config: Mapping[str, Any], names: Names, widths: list[int]) -> Iterator[Proposal]:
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
        rows, columns = 3 * size // 2, 12  # Models merge two, three or four patches to a side.
        grid = torch.tensor([[1, rows, columns]])
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))[None]
        return {
            name: _floats(shape, rows * columns),
            **dict.fromkeys(_GRIDS, grid),
            **dict.fromkeys(_SIDES, grid[:, 1:]),
            **dict.fromkeys(_PLACES, places),
            "pixel_attention_mask": _ones(1, rows * columns),
            **dict.fromkeys(["merge_sizes", "image_merge_sizes"], torch.tensor([2])),
        }

    def whole(shape: Shape, sides: Shape, count: int) -> Arguments:
        large = Settings(config, "high_res").pair("image_size") if "high_res_pixel_values" in names else None
        return {
            **dict.fromkeys([name, "prompt_pixel_values", "prompt_masks"], _floats((count, *shape, *sides))),
            "image_sizes": torch.tensor([sides] * count),
            "high_res_pixel_values": large and _floats((count, *shape, *large)),
            "aspect_ratio_ids": _ones(count, 1),
            "aspect_ratio_mask": _ones(count, *shape[:-1]),
            "task_inputs": _ones(count, setting("task_seq_len", otherwise=1)),
        }

    area = channels * math.prod(patch)
    depth, merge = setting("temporal_patch_size", otherwise=1), setting("spatial_merge_size", otherwise=1)
    if {*_GRIDS, *_SIDES, *_PLACES} & set(names):
        flat: list[Shape] = [(-1, area * depth), (1, -1, area)]
        strip, merged = (1, channels, patch[0], -patch[1]), (-1, merge * patch[0], merge * patch[1], channels)
        for shape in [*flat, strip, (-1, channels, *patch), (1, -1, channels, *patch), merged]:
            yield Proposal("image", partial(patches, shape), "frames")
    assumption = "" if stated else f"its config has no image size, so {IMAGE_SIDE} by {IMAGE_SIDE} is assumed"
    videos: list[Shape] = [(frames, channels), (channels, frames)]
    forms = [*videos * (frames > 1), (channels,), *videos * (frames == 1), (2, channels), (3, channels)]
    if tiles := setting("max_num_tiles"):
        forms.append((1, tiles, channels))
    for form in forms:
        yield Proposal("image", partial(whole, form, sides), "inputs", assumption)
    for width in dict.fromkeys([*widths, area, area + 2]):  # Some patches begin with their row and column.
        for shape in [(1, -1, width), (-1, width)]:
            yield Proposal("image", partial(patches, shape), "frames")
    yield Proposal("image", partial(patches, (-1, depth, *patch, channels)), "frames")
    side = 2 * IMAGE_SIDE  # Its patches divide into windows, where those of the stated size may not.
    assumption = f"it takes no image of {sides[0]} by {sides[1]}, so {side} by {side} is assumed"
    for form in forms[:2]:
        yield Proposal("image", partial(whole, form, (side, side)), "inputs", assumption)


def _sounds(config: Mapping[str, Any], names: Names, widths: list[int], name: str) -> Iterator[Proposal]:
    setting = Settings(config, "audio", "encoder", "speech")
    bins = setting("num_mel_bins", "input_feat_per_channel", "input_dim", "feature_size", otherwise=80)

    def clips(shape: Shape, length: int, count: int) -> Arguments:
        masks = dict.fromkeys(["input_features_mask", "feature_attention_mask"], _ones(count, length))
        beside = {  # Features come every 10 ms of a sound at 16 kHz, or every 20 ms beside its samples.
            "padding_mask": lambda: _ones(count, length),
            "chunk_sample_lengths": lambda: 160 * length * _ones(count),
            "input_values": lambda: _floats((count, 1, 320 * length)),
        }
        wanted = {other: beside[other]() for other in _required(names) if other in beside}
        return {**wanted, name: _floats((count, *shape), length), **masks}

    def clip(shape: Shape, scale: int, size: int) -> Arguments:
        return clips(shape, scale * size, 1)

    if fixed := 2 * setting("max_source_positions", otherwise=0):  # Whisper's kind takes no other length.
        yield Proposal("sound", partial(clips, (bins, -1), fixed), "inputs")
    if fixed := setting("max_length"):
        yield Proposal("sound", partial(clips, (-1, bins), fixed), "inputs")
    if name != "input_features":
        for samples in [(-1,), (setting("audio_channels", otherwise=1), -1)]:
            yield Proposal("sound", partial(clip, samples, _scale(setting, 1920)), "frames")
    for width in dict.fromkeys([bins, *widths, 128]):
        for shape in [(-1, width), (width, -1), (1, -1, width)]:
            yield Proposal("sound", partial(clip, shape, _scale(setting, 50)), "frames")


def _features(config: Mapping[str, Any], names: Names, widths: list[int]) -> Iterator[Proposal]:
    """For a part of a larger model, such as a codec's decoder or a draft model."""
    setting = Settings(config)
    wanted = [name for name in names if name in _required(names) or name == "encoder_hidden_states"]
    wanted = list(filter(_FEATURES.fullmatch, wanted))
    stated = [setting(name) for name in ("hidden_size", "encoder_hidden_size", "input_feat_size")]
    widths = list(dict.fromkeys(filter(None, [*widths, *stated])))

    def make(shapes: list[Shape], length: int) -> Arguments:
        features = {name: _floats(shape, length) for name, shape in zip(wanted, shapes, strict=True)}
        return {**features, "audio_mel_mask": _ones(1, length) == 0}

    scale = 16 if "audio_mel" in names else 1  # Spectra are subsampled.
    if 0 < len(wanted) <= 2:
        for chosen in itertools.product(widths, repeat=len(wanted)):
            yield Proposal("features", partial(make, [(1, -scale, width) for width in chosen]), "frames")
        for width in widths:
            shape = (1, width, -_scale(setting, 1920) if width == 1 else -1)  # One channel is a sound.
            yield Proposal("features", partial(make, [shape] * len(wanted)), "frames")


def _latents(config: Mapping[str, Any], names: Names) -> Iterator[Proposal]:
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


def proposals(config: Mapping[str, Any], names: Names, widths: list[int]) -> Iterator[Proposal]:
    """For a function with arguments of these names, whose first layer may have one of these widths."""
    if "_class_name" in config or "_use_default_values" in config:
        yield from _latents(config, names)
        return
    texts = list(_text(config, names))
    others = list(_images(config, names, widths))
    for name in filter(names.__contains__, ("input_features", "input_values", "inputs")):
        others += _sounds(config, names, widths, name)
    yield from texts + others or _features(config, names, widths)
    yield from itertools.starmap(_together, itertools.product(texts[:1], others))
