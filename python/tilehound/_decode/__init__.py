"""Gives a transformers model a `generate()` that takes one launch for each decoding step."""

from .generation import take_generate

__all__ = ["take_generate"]
