"""Score results as the paper does, or generate them first from a model and a test split."""

import argparse
import dataclasses
import sys
from typing import Any

from cavia_jax.cli import _arguments, _cluster
from cavia_jax.errors import CaviaError
from cavia_jax.evaluation.paper import GENERAL, REAL10K, TABLES
from cavia_jax.process import disable_accelerators

USES_JAX = True

_PROTOCOL_OPTIONS = ("views", "frames", "stride", "seed", "size", "steps", "sampler", "dtype")
_GENERATION_OPTIONS = ("protocol", "model", "data", "general", "count", "batch", *_PROTOCOL_OPTIONS)
_DEFAULTS = {"count": 1000, "batch": 1, "matcher": "sift", "free_focal": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "results",
        nargs="*",
        type=_arguments.parse_local_path,
        metavar="RESULT_DIR",
        help="a result, or a directory of them",
    )
    add(
        "--out",
        type=_arguments.parse_path,
        required=True,
        metavar="REPORT.json",
        help="the same again resumes",
    )
    add(
        "--reference",
        type=_arguments.parse_local_path,
        metavar="DIR",
        help="the real videos, named like the results",
    )
    add("--matcher", help="sift, the default, or the hub name of a SuperGlue or LightGlue")
    add(
        "--free-focal",
        action=argparse.BooleanOptionalAction,
        help="COLMAP estimates the focal length",
    )
    add(
        "--fit",
        choices=["crop", "stretch"],
        help="how the frames were made, if their shape is not that of the cameras' image",
    )
    add(
        "--workers",
        type=int,
        default=_arguments.get_core_count(),
        help="default: one for each core",
    )
    add = parser.add_argument_group("feature networks").add_argument
    add(
        "--weights",
        type=_arguments.parse_local_path,
        metavar="DIR",
        help="holds Inception for FID and I3D for FVD",
    )
    add("--download", action="store_true", help="fetch those two from their publishers")
    add("--features", metavar="HUB_NAME", help="also a Fréchet distance on this image model")
    add = parser.add_argument_group("to generate the results").add_argument
    add("--protocol", choices=list(TABLES), help="sets the defaults to those of the paper's table")
    add(
        "--model",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="several give one table, and several checkpoints of a run a curve over its steps",
    )
    add("--data", metavar="DIR", help="a built data set with a test split")
    add("--general", metavar="DIR", help="also take images from this set, with --data's cameras")
    add("--count", type=int, help="of clips; a larger count adds to an earlier run; default: 1000")
    add("--batch", type=int, help="clips that each device takes at once; default: 1")
    add("--views", type=int, help="default: 1")
    add("--frames", type=int, help="in each view; default: 14")
    add(
        "--stride",
        type=int,
        help="between the clips' frames; default: 4, or less if they are short",
    )
    add("--seed", type=int, help="default: 0")
    add(
        "--size",
        type=_arguments.parse_size,
        metavar="HEIGHTxWIDTH",
        help="default: the model's, or the data's if less",
    )
    add("--steps", type=int, help="default: the model's")
    add("--sampler", metavar="NAME", help="default: the model's")
    add("--dtype", choices=["auto", "bfloat16", "float32"], help="as for `cavia generate`")
    _arguments.add_code_argument(parser)
    _cluster.add_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    generation_options = [name for name in _GENERATION_OPTIONS if vars(args)[name] is not None]
    if args.results and generation_options:
        raise CaviaError(f"--{generation_options[0]} is for generating: give no RESULT_DIR.")
    if not args.results and not (args.model and args.data):
        if generation_options:
            raise CaviaError(f"To generate the results, add --{'data' if args.model else 'model'}.")
        raise CaviaError("Give result directories, or --model and --data to generate them.")
    if generation_options and args.reference:
        raise CaviaError("The references come from --data: leave --reference out.")
    paper_options = TABLES[args.protocol].options if args.protocol else {}
    for name, value in (_DEFAULTS | paper_options).items():
        if vars(args)[name] is None:
            setattr(args, name, value)
    if args.batch < 1:
        raise CaviaError(f"--batch must be 1 or more, not {args.batch}.")

    from cavia_jax.evaluation.samples import ReportRow, pair_with_references

    if generation_options:
        _generate_and_score(args, paper_options)
    else:
        disable_accelerators()
        rows = [ReportRow("The results", pair_with_references(args.results, args.reference))]
        _score_and_print(_create_evaluation(args), rows)


def _generate_and_score(args: argparse.Namespace, paper_options: dict[str, Any]) -> None:
    """Generates each model's test videos on all processes, and scores them on process 0.

    The report lists the flags that depart from `paper_options`, the defaults of --protocol.
    """
    from cavia_jax.evaluation.protocol import Benchmark, Protocol, find_common_size
    from cavia_jax.evaluation.samples import ReportRow
    from cavia_jax.evaluation.step_curves import get_run_step
    from cavia_jax.training import multihost

    _cluster.join_processes(args)
    args.size = args.size or find_common_size(
        args.model, list(filter(None, (args.data, args.general))), args.code
    )
    settings = {
        name: vars(args)[name] for name in _PROTOCOL_OPTIONS if vars(args)[name] is not None
    }
    # Each group of rows takes its images from --data (None), or from another store.
    image_sets = {REAL10K if paper_options or args.general else "": None}
    if args.general:
        image_sets[GENERAL] = args.general
    benchmarks = {
        (name, model_index): Benchmark(
            Protocol(model, args.data, general=image_store, **settings), args.count, args.code
        )
        for name, image_store in image_sets.items()
        for model_index, model in enumerate(args.model)
    }
    with multihost.propagate_errors():
        evaluation = _create_evaluation(args)
    evaluation.create_work_directory()
    rows = []
    for (name, model_index), benchmark in benchmarks.items():
        work_directory = evaluation.work_directory / ("general" if name == GENERAL else "")
        results = benchmark.generate(
            work_directory, f"-{model_index + 1}" if model_index else "", args.batch
        )
        rows.append(ReportRow(args.model[model_index], results, name))
    multihost.leave_cluster()
    if multihost.is_process_zero():
        first_benchmark = next(iter(benchmarks.values()))
        actual_options = vars(args) | {"count": first_benchmark.count}
        departures = [
            name.replace("_", " ")
            for name in paper_options
            if actual_options[name] != paper_options[name]
        ]
        report_entries = {"paper": args.protocol, "departures": departures}
        run_steps = {
            benchmark.protocol.model: run_step
            for benchmark in benchmarks.values()
            if (run_step := get_run_step(benchmark.stored_model))
        }
        protocol = first_benchmark.description | report_entries
        _score_and_print(evaluation, rows, run_steps=run_steps, protocol=protocol)


def _create_evaluation(args: argparse.Namespace) -> Any:
    """Returns the `Evaluation` for `args`, and prints which scores will be unavailable."""
    from cavia_jax.evaluation.run import NO_REFERENCES, Evaluation, EvaluationOptions
    from cavia_jax.io.hub import limit_torch_threads

    options = EvaluationOptions(
        **{key.name: vars(args)[key.name] for key in dataclasses.fields(EvaluationOptions)}
    )
    evaluation = Evaluation(args.out, options, with_references=bool(args.data or args.reference))
    if evaluation.uses_torch:
        limit_torch_threads()
    for reason in dict.fromkeys(evaluation.unavailable_reasons.values()):
        if reason != NO_REFERENCES:
            print(f"Some scores will be missing. {reason}", file=sys.stderr)
    return evaluation


def _score_and_print(evaluation: Any, rows: list[Any], **options: Any) -> None:
    """Scores `rows` with the `options` of `Evaluation.score`, and prints the report's table."""
    report = evaluation.score(rows, **options)
    print(evaluation.table_path.read_text(encoding="utf-8"))
    print(f"Wrote {evaluation.report_path}, {evaluation.table_path} and {evaluation.curves_path}")
    if "step_curves" in report:
        print(f"The scores over the steps are in {evaluation.step_curves_path}")
