"""The `tilehound` program inside the package, and the console command that stands for it."""

import os
import shlex
import signal
import sys
from pathlib import Path
from typing import NoReturn

PROGRAM = Path(__file__).parent / "bin" / "tilehound"


def share_cuda_libraries() -> None:
    """Lets the program and the library find this Python's NVIDIA wheels, even if it was not activated."""
    folders = [folder for folder in os.environ.get("TILEHOUND_CUDA_LIBS", "").split(":") if folder]
    for entry in sys.path:
        for package in ("cu13", "cublas", "cuda_nvrtc", "cuda_runtime", "cudnn"):
            folder = Path(entry, "nvidia", package, "lib")
            if folder.is_absolute() and os.access(folder, os.X_OK) and str(folder) not in folders:
                folders.append(str(folder))
    if folders:
        os.environ["TILEHOUND_CUDA_LIBS"] = ":".join(folders)


def program_environment() -> dict[str, str]:
    """Also tells the program how to start this package's reader of models, with this Python's packages."""
    share_cuda_libraries()
    # Not `python -m`, which would import from the working folder, and that may be a stranger's model.
    path = [entry for entry in sys.path if Path(entry).is_absolute()]
    start = f"import sys; sys.path[:] = {path!r}; from {__package__}._models.command import main; main()"
    return {**os.environ, "TILEHOUND_MODEL_READER": shlex.join([sys.executable, "-c", start])}


def main() -> NoReturn:
    # Python ignores these two, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execve(PROGRAM, [str(PROGRAM), *sys.argv[1:]], program_environment())
