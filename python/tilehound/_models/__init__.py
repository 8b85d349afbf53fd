"""Reads a model's layers for the program, by running it without weights. See docs/sources.md."""


class Refusal(Exception):
    """The model cannot be read. The message says why."""


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
