"""python launch/train.py --config=FILE [--workdir=DIR] [--config.KEY=VALUE]: `cavia train`."""

import sys

from cavia_jax.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
