"""The vLLM plugin. vLLM imports this in each of its processes, whether or not it is switched on.

It enters through three of vLLM's extension points: a platform (platform.py), which names a worker class
(worker.py), which registers an attention backend and hands over the loaded model (takeover.py).
"""

import logging
import os

VARIABLE = "TILEHOUND_VLLM"
VERSION = "0.36"  # The release of vLLM against whose source this was written.

# vLLM gives a handler only to the loggers below its own.
log = logging.getLogger("vllm.tilehound")


def choose_platform() -> str | None:
    """The entry point in vllm.platform_plugins. None leaves the choice to vLLM."""
    if os.environ.get(VARIABLE, "") in ("", "0"):
        return None
    from vllm.version import __version__

    if not __version__.startswith(f"{VERSION}."):
        decline(f"it knows vLLM {VERSION}, and this is {__version__}")
        return None
    from vllm.platforms import cuda_platform_plugin

    if cuda_platform_plugin() is None:
        decline("there is no NVIDIA GPU")
        return None
    return f"{__name__}.platform.Platform"


_declined: set[str] = set()


def decline(reason: str) -> None:
    if reason not in _declined:
        _declined.add(reason)
        log.warning("tilehound leaves everything to vLLM: %s.", reason)
