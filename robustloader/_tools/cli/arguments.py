"""The commands and their flags."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import math
import re
from typing import Any, Callable, NoReturn, Sequence

from ... import __version__
from ..._options import OPTIONS, problem_with

_DATASET = "module:name or file.py:name, of a dataset, a DataLoader, or a function or class that makes one"
_FLAGS = {name: rule.flag for name, rule in OPTIONS.items() if rule.flag is not None}
_LOADER_FLAGS = {name: flag for name, flag in _FLAGS.items() if flag.metavar is not None}
_SWITCHES = {name: flag.help for name, flag in _FLAGS.items() if flag.metavar is None}


class UsageError(Exception):
    """Printed as one line, with exit status 2."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    arguments = list(arguments)
    # torch.distributed.launch puts --local-rank first, but it is meant for the script.
    from_launcher = [arguments.pop(0)] if arguments and re.match("--local[-_]rank=", arguments[0]) else []
    parser = _Parser(prog="robustloader", description="Protect, check and explain PyTorch data loading.")
    parser.add_argument("--version", action="version", version=f"robustloader {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary, add_flags in (
        ("run", "run an unchanged script with every DataLoader protected", _add_run),
        ("scan", "load every sample of a dataset, and list the bad ones", _add_scan),
        ("profile", "show where a sample's time goes, and find the fastest settings", _add_profile),
        ("report", "say what happened on all ranks, from a log folder", _add_report),
        ("stress", "inject faults into real workers, and check the five promises", _add_stress),
    ):
        description = f"{summary[0].upper()}{summary[1:]}."
        add_flags(commands.add_parser(name, help=summary, description=description, allow_abbrev=False))
    program = _split_off_program(arguments) if arguments[:1] == ["run"] else []
    options = parser.parse_args(arguments)
    first_argument = 2 if program[:1] == ["-m"] else 1
    options.program = [*program[:first_argument], *from_launcher, *program[first_argument:]] if program else []
    return options


def _split_off_program(arguments: list[str]) -> list[str]:
    """argparse would read the script's flags as ours, and drop a `--` among them."""
    at = 1
    while at < len(arguments) and arguments[at].startswith("-") and arguments[at] not in ("-m", "--"):
        takes_value = arguments[at][2:].replace("-", "_") in (*_LOADER_FLAGS, "validate", "raise_on")
        at += 1 + takes_value
    program = arguments[at:]
    del arguments[at:]
    return program[1:] if program[:1] == ["--"] else program


def loader_options(options: argparse.Namespace) -> dict[str, Any]:
    """The loader options that were given on the command line."""
    return {name: value for name, value in vars(options).items() if name in _FLAGS}


def _add_loader_flags(parser: argparse.ArgumentParser, *names: str, **more_help: str) -> None:
    for name in names:
        metavar, text = _LOADER_FLAGS[name]
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=_option_reader(name),
            default=argparse.SUPPRESS,
            metavar=metavar,
            help=text + more_help.get(name, ""),
        )
    parser.add_argument(
        "--validate", metavar="FUNCTION", help="a check of each sample, such as robustloader:all_finite"
    )


def _option_reader(name: str) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        value = text if name == "log_dir" else _value_of(text)
        if (objection := problem_with(name, value)) is not None:
            raise argparse.ArgumentTypeError(objection)
        return value

    return read


def _error_names(text: str) -> list[str]:
    """Parse a comma-separated list of exception classes into module:name form."""
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if ":" not in name and problem_with("raise_on", getattr(builtins, name, name) or name) is not None:
            raise argparse.ArgumentTypeError(f"{name!r} is not a built-in exception; give any other as module:name")
    return [name if ":" in name else f"builtins:{name}" for name in names]


def _value_of(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return None if text.lower() == "none" else text


def _at_least(least: int, kind: type = int) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(text) < math.inf:
                return kind(text)
        raise argparse.ArgumentTypeError(f"must be a {'whole ' * (kind is int)}number, {least} or more, not {text!r}")

    return read


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module | command) [ARGS ...]"
    parser.epilog = "The processes that it starts are protected too. The exit status is the script's."
    _add_loader_flags(parser, *_LOADER_FLAGS, sample_timeout=" (default: auto)")
    parser.add_argument(
        "--raise-on",
        type=_error_names,
        default=[],
        metavar="CLASSES",
        help="errors to raise at once, such as NameError,AttributeError or package.errors:ConfigError",
    )
    for name, text in _SWITCHES.items():
        parser.add_argument(f"--{name.replace('_', '-')}", action="store_true", default=argparse.SUPPRESS, help=text)
    parser.add_argument("--profile", action="store_true", help="at exit, say whether and why each loader was slow")


def _add_scan(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 1 if a sample is bad, or if a DataLoader fails a check for wrong data. "
        "Ctrl-C ends the scan and keeps its findings."
    )
    parser.add_argument("dataset", metavar="DATASET", help=_DATASET)
    parser.add_argument("--key", metavar="K", help="load only this sample, in the foreground, for a debugger")
    parser.add_argument(
        "--limit", type=_at_least(1), metavar="N", help="stop after N samples (default: all, or 100000 of a stream)"
    )
    parser.add_argument(
        "--workers", type=_at_least(1), metavar="N", help="default: one for each core, up to 16; 1 for a stream"
    )
    parser.add_argument(
        "--accept", action="store_true", help="have training replace the bad samples quietly, outside max_bad"
    )
    parser.add_argument("--any-shape", action="store_true", help="accept the few samples whose shapes differ")
    parser.add_argument("--start-method", choices=("fork", "spawn", "forkserver"), help="of the workers")
    flags = ("log_dir", "retries", "sample_timeout", "recovery_timeout", "memory_budget")
    _add_loader_flags(parser, *flags, sample_timeout=" (default: 60)")
    _add_json(parser)


def _add_profile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="TARGET", help=_DATASET)
    parser.add_argument(
        "--duration",
        type=_at_least(1, float),
        default=20.0,
        metavar="SECONDS",
        help="about how long to measure (default: 20)",
    )
    parser.add_argument("--html", metavar="FILE", help="also write a page with pictures")
    _add_json(parser)


def _add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="LOG_DIR", nargs="?", help="default: $ROBUSTLOADER_LOG_DIR")
    parser.add_argument("--html", metavar="FILE", help="also write a page with a timeline and memory plots")
    parser.add_argument("--bad-files", action="store_true", help="print only the bad files' paths, one to a line")
    _add_json(parser)


def _add_stress(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a promise broke."
    parser.add_argument("dataset", metavar="DATASET", nargs="?", help=f"{_DATASET} (default: a built-in one)")
    parser.add_argument("--seed", type=_at_least(0), metavar="N", help="of the schedule (default: a random one)")
    until = parser.add_mutually_exclusive_group()
    until.add_argument(
        "--duration",
        type=_at_least(0, float),
        default=30.0,
        metavar="SECONDS",
        help="start no round after this long, once each kind has had a turn (default: 30)",
    )
    until.add_argument("--faults", type=_at_least(1), metavar="N", help="go on until N faults have been injected")
    until.add_argument("--rounds", type=_at_least(1), metavar="N", help="run exactly N rounds")
    until.add_argument("--round", type=_at_least(0), metavar="N", help="run only this round, to repeat a failure")
    parser.add_argument("--compare", action="store_true", help="also show how torch's loader fares on each fault")
    _add_json(parser)
