"""Gives a transformers model a `generate()` that takes one launch for each decoding step."""

from .generation import generate_notes, take_generate

__all__ = ["generate_notes", "take_generate"]
