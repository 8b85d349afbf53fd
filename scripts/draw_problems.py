#!/usr/bin/env python3
"""Draws the GEMM shapes of data/search: `draw_problems.py held-out`, `practice` or `grouped`.

Of the first two, half are regular, with sides as models have them, and half are irregular. They share no
shape with each other, nor with the built-in suites, none of which has these pairs of N and K.
"""

import math
import random
import sys

Shape = tuple[int, int, int]

COUNTS = {"practice": 800, "held-out": 200}
# Larger products would take most of the GPU's time, and all their good configs are within a few percent.
MOST_PRODUCTS = 2**36
TOKENS = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192]
POWERS = [2**exponent for exponent in range(7, 14)]
OTHER_SIDES = [192, 320, 384, 640, 896, 1152, 1280, 1536, 1792, 2560, 3072, 3584, 4608, 5632, 9216, 11008]
GROUPED = 60
EXPERTS = [8, 16, 32, 64, 128, 256]
WIDTHS = [512, 768, 1024, 1408, 2048, 2816, 3072, 4096, 5120, 7168, 12288]


def regular(generator: random.Random) -> Shape:
    sides = [generator.choice(OTHER_SIDES), generator.choice(POWERS + OTHER_SIDES)]
    generator.shuffle(sides)
    return generator.choice(TOKENS), sides[0], sides[1]


def irregular(generator: random.Random) -> Shape:
    def spread(least: int, most: int) -> int:
        return round(math.exp(generator.uniform(math.log(least), math.log(most))))

    while True:
        m, n, k = spread(2, 8000), 8 * spread(12, 1600), 8 * spread(12, 1600)
        if n % 64 != 0 and k % 64 != 0:
            return m, n, k


def print_grouped(generator: random.Random) -> None:
    print("m,n,k,groups,dtype")
    for _ in range(GROUPED):
        while True:
            groups, n, k = generator.choice(EXPERTS), generator.choice(WIDTHS), generator.choice(WIDTHS)
            m = round(groups * math.exp(generator.uniform(0, math.log(1024))))
            if 2**26 <= groups * n * k <= 2**29 and m * n * k <= 4 * MOST_PRODUCTS:
                break
        print(m, n, k, groups, "bf16", sep=",")


def main() -> None:
    generator = random.Random(1)
    if sys.argv[1] == "grouped":
        return print_grouped(generator)
    shapes: list[Shape] = []
    lists = {}
    for name, count in COUNTS.items():
        start = len(shapes)
        while len(shapes) < start + count:
            shape = (regular, irregular)[len(shapes) % 2](generator)
            if math.prod(shape) <= MOST_PRODUCTS and shape not in shapes:
                shapes.append(shape)
        lists[name] = shapes[start:]
    print("m,n,k", *(",".join(map(str, shape)) for shape in lists[sys.argv[1]]), sep="\n")


if __name__ == "__main__":
    main()
