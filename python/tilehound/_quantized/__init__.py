"""Layers that hold packed weights, and the checkpoints that they come from and go back to."""


def register_checkpoints() -> None:
    """Lets transformers load AWQ, GPTQ, compressed-tensors, ModelOpt and MXFP4 checkpoints as packed weights.

    No other package is needed for them. Any other checkpoint loads as before.
    """
    from .loading import register

    register()
