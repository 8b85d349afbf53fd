"""Gives a transformers model a `generate()` that takes one launch for each decoding step."""

from .generation import install

__all__ = ["install"]
