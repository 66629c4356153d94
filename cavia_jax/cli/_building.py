"""Arguments and output shared by the commands that build a data set."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cavia_jax.cli._arguments import get_core_count, parse_local_path
from cavia_jax.errors import CaviaError

if TYPE_CHECKING:
    from cavia_jax.data.builder.filtering import FilterInput
    from cavia_jax.data.builder.runners import Runner
    from cavia_jax.data.store import Store


def parse_count(text: str) -> int:
    """Parses `text` as a positive integer."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_build_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags for the split, the failure limit, cached latents and the workers."""
    add = parser.add_argument
    add(
        "--test-fraction",
        type=float,
        default=0.01,
        metavar="FRACTION",
        help="of the scenes that have no published split; default: %(default)s",
    )
    add(
        "--max-failures",
        type=float,
        default=0.5,
        metavar="FRACTION",
        help="of the inputs, above which the build is an error; default: %(default)s",
    )
    add(
        "--latents",
        type=parse_local_path,
        metavar="MODEL",
        help="cache latents with this model's encoder",
    )
    runner_group = parser.add_mutually_exclusive_group()
    runner_group.add_argument(
        "--workers",
        type=parse_count,
        metavar="N",
        help="default: one per core, or 1 with --latents",
    )
    runner_group.add_argument(
        "--beam",
        nargs="?",
        const="FnApiRunner",
        metavar="RUNNER",
        help="run on Apache Beam; default runner: %(const)s, on this machine",
    )
    add("--beam-option", action="append", default=[], metavar="KEY=VALUE", help="may be repeated")


def add_filter_arguments(
    parser: argparse.ArgumentParser, filters: Sequence[str], timeout: int
) -> None:
    """Adds the build flags, --seed, --skip for `filters`, and --timeout (default `timeout`)."""

    def parse_filter_names(text: str) -> list[str]:
        names = text.lower().replace("-", "_").replace(",", " ").split()
        if unknown := [name for name in names if name not in filters]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(filters)}")
        return names

    add = parser.add_argument
    add(
        "--skip",
        type=parse_filter_names,
        action="extend",
        default=[],
        metavar="FILTER[,FILTER]",
        help=f"switch filters off: {', '.join(filters)}",
    )
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="with a file's name, decides its random choices; default: %(default)s",
    )
    add(
        "--timeout",
        type=parse_count,
        default=timeout,
        metavar="SECONDS",
        help="abandon an input when one clip takes longer; default: %(default)s",
    )
    add_build_arguments(parser)


def _get_worker_count(args: argparse.Namespace) -> int:
    return args.workers or (1 if args.latents else get_core_count())


def get_threads_per_worker(args: argparse.Namespace, inputs: int) -> int:
    """Divides the cores among the busy workers, so that a few `inputs` still use them all."""
    return 1 if args.beam else max(1, get_core_count() // min(_get_worker_count(args), inputs))


def get_workers_per_input(args: argparse.Namespace, video_count: int) -> int:
    """Returns how many workers alternate on each video's windows, so that none is idle."""
    return 1 if args.beam else max(1, _get_worker_count(args) // video_count)


def make_runner(args: argparse.Namespace) -> "Runner":
    """Returns the task runner that --workers or --beam selects."""
    from cavia_jax.data import builder

    if args.beam:
        return builder.make_beam_runner(args.beam, [f"--{o.lstrip('-')}" for o in args.beam_option])
    if args.beam_option:
        raise CaviaError("--beam-option needs --beam.")
    return builder.make_local_runner(_get_worker_count(args))


def filter_and_build(
    args: argparse.Namespace,
    inputs: Sequence["FilterInput"],
    command: str,
    workers_per_input: int = 1,
    scene_units: bool = False,
) -> "Store":
    """Filters `inputs` into the store at --out, and prints the report of `command`.

    Args:
        args: the parsed flags.
        inputs: the videos or assets.
        command: "curate" or "render".
        workers_per_input: the number of workers that divide each input between them.
        scene_units: marks the store's cameras as being in scene units.
    """
    from cavia_jax.curation import report
    from cavia_jax.curation.dataset import make_dataset
    from cavia_jax.data.builder import BuildSettings

    def print_report(summary: dict[str, Any]) -> None:
        print(*report.format_summary(summary), sep="\n")
        print(f"See {Path(args.out) / report.ROWS_FILENAME} and {report.PLOT_FILENAME} beside it.")

    settings = BuildSettings(
        args.size, test_fraction=args.test_fraction, latents=args.latents, scene_units=scene_units
    )
    _, store = make_dataset(
        inputs,
        args.out,
        settings,
        command,
        make_runner(args),
        args.timeout,
        progress=True,
        max_failures=args.max_failures,
        workers_per_input=workers_per_input,
        on_report=print_report,
    )
    print_store_summary(store)
    return store


def print_store_summary(store: "Store") -> None:
    """Prints the size of `store`, and its clip counts by split and kind."""
    from cavia_jax.data.store import SKIPPED_FILENAME

    height, width = store.size
    megabytes = sum(store.shards.values()) / 1e6
    latents = f", latents of encoder {store.encoder}" if store.encoder else ""
    print(f"{store.path}: {store.format}, {height}x{width}, {megabytes:,.1f} MB{latents}")
    for split, clips in store.index.items():
        for kind, clip_count in Counter(clip.kind for clip in clips).items():
            lengths = [clip.length for clip in clips if clip.kind == kind]
            span = "-".join(map(str, sorted({min(lengths), max(lengths)})))
            noun = "clips" if clip_count > 1 else "clip"
            print(f"  {split}: {clip_count:,} {kind} {noun} of {span} frames")
        if not clips:
            print(f"  {split}: no clips")
    if store.skipped:
        print(
            f"  skipped scenes: {store.skipped:,}, "
            f"with their reasons in {store.path / SKIPPED_FILENAME}"
        )
