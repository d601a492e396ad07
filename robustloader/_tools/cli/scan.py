"""`robustloader scan`."""

from __future__ import annotations

import argparse
import ast
import faulthandler
import itertools
import os
import textwrap
import time
import warnings
from typing import Any, Iterator

from ..._faults.pickled_error import format_error
from ..._observe.event_file import storable
from ..._text import count, duration, lines, one_line, show_error, show_key, show_keys, users_frames
from ..scan.findings import Findings
from . import output, targets
from .arguments import UsageError, loader_options

_MOST_WORKERS = 16
_LISTED = 50  # for each cause


def main(options: argparse.Namespace) -> int:
    targets.split(options.dataset)
    settings = {"sample_timeout": 60, **loader_options(options)}
    if log_dir := settings.get("log_dir") or os.environ.get("ROBUSTLOADER_LOG_DIR"):
        settings["log_dir"] = os.path.abspath(os.path.expanduser(log_dir))  # before the dataset can change folder
    if options.accept and (not log_dir or options.key is not None):
        raise UsageError("--accept marks a whole scan's findings in the log folder, so it needs --log-dir and no --key")
    if options.key is not None:
        return _load_one(options)
    output.end_on_sigterm_as_on_ctrl_c()
    with output.prints_diverted():
        scanner = _make_scanner(options, settings)
        began = time.monotonic()
        with output.progress_bar(scanner.findings.total or options.limit, " samples") as bar:

            def show(findings: Findings) -> None:
                bar.set_postfix_str(f"{len(findings.bad)} bad", refresh=False)
                bar.update(findings.scanned - bar.n)

            findings = scanner.run(show, options.any_shape, options.accept)
    seconds = time.monotonic() - began
    shapes_vary = scanner.shapes.vary and not options.any_shape
    if options.json:
        output.print_json({**_as_dict(findings), "shapes_vary": shapes_vary, "seconds": round(seconds, 3)})
    else:
        print("\n".join(_as_text(findings, seconds, shapes_vary)))
    return 130 if findings.interrupted else int(bool(findings.bad or findings.error or findings.wrong_data))


def _make_scanner(options: argparse.Namespace, settings: dict[str, Any]) -> Any:
    found = targets.find_dataset(options.dataset)
    # Imported after the user's module, which may need to configure torch first.
    from ..scan.scanner import STREAM_LIMIT, Data, Scanner

    data, keys = Data.of(found), None
    if not data.is_stream:
        keys = data.keys()
        if keys is None and options.limit is None:
            raise UsageError(f"{options.dataset} has no length: give --limit N to scan the keys from 0 to N-1")
        keys = range(options.limit) if keys is None else keys[: options.limit]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return Scanner(
        data,
        keys,
        options.limit or STREAM_LIMIT,
        num_workers=options.workers or (1 if data.is_stream else min(cores, _MOST_WORKERS)),
        validate=options.validate and targets.find_function(options.validate),
        multiprocessing_context=options.start_method,
        **settings,
    )


def _load_one(options: argparse.Namespace) -> int:
    """Load one sample in this process. An error is not caught, so that a debugger stops at it."""
    if options.json:
        raise UsageError("--key is for a debugger, and doesn't take --json")
    found = targets.find_dataset(options.dataset)
    from ..._fetch.shapes import outline
    from ..scan.scanner import Data

    data, key = Data.of(found), _key_of(options.key)
    validate = options.validate and targets.find_function(options.validate)
    faulthandler.enable()
    if data.is_stream:
        position = key[-1] if isinstance(key, tuple) and key else key
        if type(position) is not int or position < 0:
            raise UsageError(f"a stream's --key is the position of an item, not {options.key!r}")
        items = list(itertools.islice(data.dataset, position, position + 1))
        if not items:
            raise UsageError(f"the stream ends before item {position}")
        sample = items[0]
    else:
        keys = data.keys()
        if keys is not None and key not in keys:
            if options.key not in keys:
                raise UsageError(f"the dataset has {count(len(keys), 'sample')}, and none with the key {options.key}")
            key = options.key
        sample = data.load(key)
    if sample is None:
        print(f"Sample {show_key(key)} is None.")
        return 1
    if validate and (verdict := validate(sample)) is not None and not verdict:
        print(f"Sample {show_key(key)} loads, and {one_line(options.validate)} rejects it.")
        return 1
    print(
        f"Sample {show_key(key)} loads:", *(one_line(f"{name} is {form}") for name, form in outline(sample)), sep="\n  "
    )
    return 0


def _key_of(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def _as_dict(findings: Findings) -> dict[str, Any]:
    causes = findings.by_cause()
    error = findings.error
    return {
        "dataset": findings.dataset,
        "findings": [{"check": check, "message": text} for check, text in findings.wrong_data.items()],
        "scanned": findings.scanned,
        "total": findings.total,
        "bad": [{**each._asdict(), "key": storable(each.key)} for cause in causes for each in cause.findings],
        "causes": [
            {
                "reason": cause.findings[0].reason,
                "error": cause.findings[0].error,
                "count": len(cause.findings),
                "keys": [storable(each.key) for each in cause.findings],
                "traceback": cause.traceback,
            }
            for cause in causes
        ],
        "printed": [
            {"text": lines(text), "keys": list(map(storable, keys))} for text, keys in findings.printed.items()
        ],
        "interrupted": findings.interrupted,
        "reached_limit": findings.reached_limit,
        "error": error and {"error": show_error(error), "traceback": format_error(error)},
        "saved_in": findings.saved_in,
        "accepted": findings.accepted,
    }


def _as_text(findings: Findings, seconds: float, shapes_vary: bool) -> Iterator[str]:
    for check, text in findings.wrong_data.items():
        yield f"Failed the check {check}: {text}\n"
    for cause in findings.by_cause():
        first = cause.findings[0]
        yield f"{count(len(cause.findings), 'sample')} ({first.reason}): {one_line(first.error)}"
        for each in cause.findings[:_LISTED]:
            facts = [each.file or "", one_line(each.error) * (each.error != first.error)]
            yield "  ".join(["", show_key(each.key), *filter(None, facts)])
        if len(cause.findings) > _LISTED:
            yield f"  and {len(cause.findings) - _LISTED} more, which --json lists"
        if cause.traceback and first.reason != "none":
            yield textwrap.indent(users_frames(cause.traceback), "    ")
        yield ""
    for text, keys in list(findings.printed.items())[:_LISTED]:
        yield f"{count(len(keys), 'sample')} loaded, but printed: {one_line(text)}\n  {show_keys(keys, _LISTED)}\n"
    if len(findings.printed) > _LISTED:
        yield f"Samples printed {len(findings.printed) - _LISTED} more texts, which --json lists.\n"
    if findings.error is not None:
        yield f"The scan could not go on:\n{textwrap.indent(users_frames(format_error(findings.error)), '    ')}\n"
    if shapes_vary:
        yield "The samples vary in shape, so their shapes were not judged. Batching them needs a collate_fn."
    of_all = f" of the {findings.total}" if findings.total not in (None, findings.scanned) else ""
    ending = ", until interrupted" if findings.interrupted else ", up to the limit" if findings.reached_limit else ""
    yield (
        f"Scanned {findings.scanned}{of_all} samples of {one_line(findings.dataset)} in {duration(seconds)}{ending}: "
        f"{len(findings.bad) or 'none'} bad."
    ) + f" The loader failed {count(len(findings.wrong_data), 'check')}." * bool(findings.wrong_data)
    if printers := sum(map(len, findings.printed.values())):
        yield f"{count(printers, 'other')} printed on standard error, as a decoder may for a damaged file."
    if findings.saved_in is not None:
        yield f"Saved in {one_line(findings.saved_in)}. A run with this log folder starts from it."
    if findings.accepted:
        yield "They are marked as accepted: such a run won't load them, warn of them or count them against max_bad."
