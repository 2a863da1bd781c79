"""The command line."""

import argparse
import sys
from collections.abc import Sequence

import shardviz as sv
from shardviz._api.result import Result
from shardviz._core.errors import ShardingError
from shardviz._core.hardware import CHIPS
from shardviz._core.jobs import REMAT, Job, Serving, Training, checked_job
from shardviz._core.parsing import axis_sizes, axis_uses
from shardviz._core.words import printable
from shardviz._models.builtin_models import NAMES

_EXIT_CODES = """exit codes:
  0  nothing is wrong; for diff, nothing changed
  1  a warning or an error was found; for diff, something changed
  2  bad input"""
_EXAMPLE = (
    "shardviz plan llama-3.1-70b --mesh data=32,model=8 --fsdp data --tensor model --chip v5e"
)


def _parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "shardviz",
        description="See how a model is sharded across devices.",
        epilog=f"example:\n  {_EXAMPLE}\n\n{_EXIT_CODES}",
        formatter_class=style,
    )
    parser.add_argument("--version", action="version", version=sv.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    plan, search, show, diff = (
        commands.add_parser(
            name, help=purpose, description=purpose, epilog=_EXIT_CODES, formatter_class=style
        )
        for name, purpose in {
            "plan": "Lay a model out on a mesh, with no devices and no weights.",
            "search": "Rank the meshes on which a job could run.",
            "show": "Print a saved layout.",
            "diff": "Compare two saved layouts.",
        }.items()
    )
    for command in (plan, search):
        _add_model_and_job(command)
    search.add_argument("--chip", required=True, help=", ".join(CHIPS))
    search.add_argument("--devices", help="by default, the fewest that hold the job")
    plan.add_argument("--mesh", required=True, help="axis sizes, such as data=32,model=8")
    plan.add_argument("--fsdp", metavar="AXIS", help="the axis for FSDP")
    plan.add_argument("--tensor", metavar="AXIS", help="the axis for tensor parallelism")
    plan.add_argument(
        "--expert",
        metavar="AXIS",
        help="the axis for experts; with none of these three, the axes' names decide",
    )
    plan.add_argument("--zero", type=int, choices=(1, 2, 3), default=3, help="ZeRO stage (3)")
    plan.add_argument("--chip", help=f"{', '.join(CHIPS)}, or a size such as 24GiB")
    show.add_argument(
        "layout", help="a .json file from layout.save or plan -o, or a distributed checkpoint"
    )
    diff.add_argument("before", help="a saved layout")
    diff.add_argument("after", help="another")
    for command in (plan, search, show):
        command.add_argument(
            "--ignore", action="append", default=[], metavar="CODE", help="a finding to let pass"
        )
    for command in (plan, search, show, diff):
        formats = ".html, .png, .svg" + (
            " or .csv" if command in (search, diff) else ", .csv or .json"
        )
        command.add_argument("-o", "--output", metavar="FILE", help=f"also save as {formats}")
    return parser


def _add_model_and_job(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "model",
        metavar="MODEL",
        help=f"{', '.join(NAMES)}; a Hugging Face name; a folder, config.json, "
        "safetensors file or index",
    )
    command.add_argument("--dtype", help="of the weights, such as bf16")
    command.add_argument("--optimizer", help="adam or sgd: adds gradients and state")
    job = command.add_argument_group(
        "a job: training, or with --context, serving", "Counts can be written as 4096, 4,096 or 4k."
    )
    job.add_argument("--batch", help="the sequences of a step, on all devices")
    job.add_argument("--sequence", help="the tokens of each, in training")
    job.add_argument("--remat", help=f"{', '.join(REMAT)}; by default, the fastest that fits")
    job.add_argument("--microbatches", help="by default, the fewest that fit")
    job.add_argument("--context", help="the tokens of each, in serving")
    job.add_argument("--cache-dtype", help="of keys and values, such as int8")


def _job(options: argparse.Namespace) -> Job | None:
    training = options.sequence, options.remat, options.microbatches
    serving = options.context, options.cache_dtype
    is_training, is_serving = (any(v is not None for v in each) for each in (training, serving))
    if is_training and is_serving:
        raise ValueError(
            "--sequence, --remat and --microbatches are for training, and --context and "
            "--cache-dtype for serving. Give one kind."
        )
    if options.batch is not None:
        return (
            Serving(options.batch, *serving) if is_serving else Training(options.batch, *training)
        )
    if is_training or is_serving or options.command == "search":
        raise ValueError("A job needs --batch, with --sequence to train or --context to serve.")
    return None


def _search(options: argparse.Namespace) -> Result:
    given = {name: getattr(options, name) for name in ("chip", "devices", "dtype", "optimizer")}
    return sv.search(options.model, checked_job(_job(options)), **given)


def _plan(options: argparse.Namespace) -> Result:
    sizes = axis_sizes(options.mesh)
    spelled = {axis.lower(): axis for axis in sizes} | {axis: axis for axis in sizes}
    given = {use: getattr(options, use) for use in ("fsdp", "tensor", "expert")}
    uses = {
        use: spelled.get(axis.strip(), spelled.get(axis.strip().lower(), axis))
        for use, axis in given.items()
        if axis is not None
    } or axis_uses(sizes)
    sharder = sv.ParallelSharder(
        uses.get("fsdp"), uses.get("tensor"), uses.get("expert"), options.zero
    )
    return sv.plan(
        options.model,
        sizes,
        sharder,
        dtype=options.dtype,
        optimizer=options.optimizer,
        chip=options.chip,
        job=_job(options),
    )


def _run(options: argparse.Namespace) -> int:
    result: Result
    if options.command == "diff":
        result = sv.diff(options.before, options.after)
        failed = bool(result)
    else:
        make = {"plan": _plan, "search": _search}.get(options.command)
        result = make(options) if make else sv.load(options.layout)
        try:
            sv.check(result, ignore=options.ignore)
            failed = False
        except ShardingError:
            failed = True
    if options.output:
        result.save(options.output)
    sv.show(result)
    return int(failed)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _run(options)
    except BrokenPipeError:  # the reader, such as head, has had enough
        return 0
    except (OSError, ValueError, TypeError, ImportError) as error:
        message = "\n".join(map(printable, str(error).splitlines()))
        print(f"shardviz: {message}", file=sys.stderr)
        return 2
