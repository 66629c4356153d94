"""python convert_weights.py SOURCE [--out DIR] [--verify]: the same as `cavia convert`."""

import sys

from cavia_jax.cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
