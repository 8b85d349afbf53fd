#!/usr/bin/env python3
"""Checks that each layer includes only itself and the layers before it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = [
    "include",
    "kernels",
    "src/base",
    "src/gpu",
    "src/jit",
    "src/vendor",
    "src/ops",
    "src/policy",
    "src/db",
    "src/runtime",
    "src/sources",
    "src/referee",
    "src/search",
    "src/evolve",
    "src/emit",
    "dropin",
    "cli",
]
SUFFIXES = {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def layer_of(root: Path, file: Path) -> str | None:
    return next((layer for layer in LAYERS if file.is_relative_to(root / layer)), None)


def resolve(root: Path, includer: Path, name: str) -> Path | None:
    """The project's file behind an #include, or None for a system or generated header."""
    folders = [includer.parent, root / "include", root / "kernels", root / "src", root]
    return next(((folder / name).resolve() for folder in folders if (folder / name).is_file()), None)


def violations(root: Path, file: Path) -> Iterator[str]:
    layer = layer_of(root, file)
    if layer is None:
        yield f"{file.relative_to(root)}: is in no layer; add its folder to LAYERS in {Path(__file__).name}"
        return
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), start=1):
        if match := INCLUDE.match(line):
            target = resolve(root, file, match[1])
            if target and target.is_relative_to(root) and layer_of(root, target) not in allowed:
                yield f"{file.relative_to(root)}:{number}: {layer} may not include {target.relative_to(root)}"


def main() -> int:
    root = (Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent).resolve()
    tops = {layer.split("/")[0] for layer in LAYERS}
    files = sorted(file for top in tops for file in (root / top).rglob("*") if file.suffix in SUFFIXES)
    found = [message for file in files for message in violations(root, file)]
    for message in found:
        print(message, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
