"""The likely cause, and what to do.

1. Of the runs in a folder, the latest that ended badly is explained.
2. The earliest failure of a loader comes first, since the other ranks' errors follow from it.
3. Then an error elsewhere in the program, unless it only says that another rank has exited.
4. Then a process whose log stops without an "exit" entry.
5. If every run ended well, a failed check for wrong data is named, or else the most common incident.
"""

from __future__ import annotations

import re
import time
from typing import NamedTuple

from ..._observe.event_file import Entry, number_in, text_in
from ..._text import count, duration, one_line, show_keys, size
from .processes import Process
from .tally import TITLES, Group, Tally, vitals_of

_NEARLY_FULL = 0.05
_STARVED = 0.25  # of the time spent waiting
_LONG_ENOUGH = 30.0
_SILENT_IF_RUNNING = 120.0
_ANOTHER_RANK = re.compile(r"^RankFailed|^Dist\w*Error|\b(NCCL|[Gg]loo)\b")
_REPAIR = "Repair or remove those samples. `robustloader scan` lists them all, and its --key loads one for a debugger."
_LEAK = (
    "Look for what the dataset keeps from sample to sample. Meanwhile set memory_budget, so that workers are "
    "recycled in time, or lower num_workers."
)
NOTHING = "Nothing."
_FIX = "Make the change that each failed check's message asks for."
_STORAGE = "Check the storage. recovery_timeout sets how long an outage is waited out."
_HUNG = "The stack shows where it waited. Set sample_timeout to a number of seconds to have such a worker replaced."
_KILLED = "Check dmesg and the scheduler's log for what killed it: a memory limit, a time limit, preemption or a user."
_AFTER_ERROR = (
    ("^CheckFailed", _FIX),
    ("TooManyBadSamples", f"{_REPAIR} If they are expected, raise max_bad."),
    ("StreamBroken|StreamDied", "Load its records through robustloader.guarded, or set stream_recovery."),
    ("memory_budget|OOM killer|need more memory", "Raise the memory limit or memory_budget, or lower num_workers."),
    ("waiting for a lock", "Use a lock that the kernel releases when its holder dies, such as fcntl.flock."),
    ("survive fork", 'Look at the stack below. If it is inside a library, try multiprocessing_context="spawn".'),
    ("refused a new process", "Raise that limit, or lower num_workers."),
    (r"\(recovery_timeout\)", _STORAGE),
    ("timed out after", "Raise the loader's timeout, which bounds recoveries too, or look for slow samples."),
    ("WorkerDied", _KILLED),
    ("RankFailed", "Look at that rank's own output: its loader left no log here."),
    ("", "Fix the error in the traceback below. `robustloader scan` shows which samples have it."),
)
_AFTER_INCIDENT = {
    "quarantine": _REPAIR,
    "restart crash": f"The stack shows where it crashed. {_REPAIR}",
    "restart hang": "The stack shows where it hung. If the sample is only slow, raise sample_timeout.",
    "quarantine hang": f"{_REPAIR} If one is only slow, raise sample_timeout, and delete its saved line.",
    "restart memory": _LEAK,
    "restart": _KILLED,
    "supervisor": _KILLED,
    "recycle": "Look for what the dataset keeps from sample to sample, or raise memory_budget.",
    "memory": _LEAK,
    "retry": "Nothing was lost. If it goes on, check the storage.",
    "outage": _STORAGE,
    "stall": _HUNG,
    "refused": "Raise that limit, or lower num_workers.",
    "stream": "Give the dataset state_dict and load_state_dict, or load its records through robustloader.guarded.",
}


class Diagnosis(NamedTuple):
    outcome: str  # "failed", "killed", "interrupted", "running", "survived", "clean" or "unknown"
    cause: str
    advice: str
    traceback: str = ""


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def diagnose(tally: Tally) -> Diagnosis:
    runs = tally.processes.runs()
    for later, run in enumerate(reversed(runs)):
        found = _why_it_ended(run)
        if found is not None:
            since = f" {count(later, 'later run')} did not fail." * bool(later)
            return found._replace(cause=found.cause + since)
    latest = runs[-1] if runs else []
    is_running = any(process.exit is None for process in latest)
    was_left = not is_running and any(process.left_its_last_epoch for process in latest)
    opening = "The run is still going." if is_running else "The run finished." if runs else "No failure is logged."
    if not is_running and any(process.stopped_an_endless_epoch for process in latest):
        opening = "The run has ended, and no loader failed."
    if was_left:  # Hydra and Lightning, for two, catch an error and then exit
        opening = (
            "No loader failed. The program left its last epoch early: "
            "if that was an error, it is in the program's own output."
        )
    ending = "running" if is_running else None
    if any(process.was_interrupted for process in latest):
        opening, ending = "The run was stopped with Ctrl-C.", "interrupted"
    if tally.findings:
        names = ", ".join(sorted({one_line(text_in(each.example.details, "check"), 40) for each in tally.findings}))
        cause = f"{opening} Its pipeline failed {count(len(tally.findings), 'check')} for wrong data: {names}."
        return Diagnosis(ending or "survived", cause, _FIX)
    incidents = [group for group in tally.groups if group.kind in TITLES]
    if incidents:
        bad_samples = [group for group in incidents if group.kind == "quarantine"]
        worst = (bad_samples or incidents)[0]  # bad samples come first, since they cost data
        return _of_incident(worst, ending or "survived", opening, len(bad_samples[1:]))
    if tally.quarantines:
        number = sum(sum(each.reasons.values()) for each in tally.quarantines)
        return Diagnosis("survived", f"{opening} The saved quarantine has {count(number, 'bad sample')}.", _REPAIR)
    if not runs:
        return Diagnosis("unknown", "No event could be read.", "See the problems below.")
    starved = not tally.diagnoses and any(  # an older log has only the waits
        each.seconds > _LONG_ENOUGH and each.waited > _STARVED * each.seconds for each in tally.waits.values()
    )
    advice = "Much of the time went to waiting for data: more workers may help." if starved else NOTHING
    return Diagnosis(ending or "clean", f"{opening} Loading had no incidents.", advice)


def _why_it_ended(run: list[Process]) -> Diagnosis | None:
    # What follows Ctrl-C, such as the launcher killing the other ranks, is no failure.
    stopped_at = min((each.uncaught.time for each in run if each.uncaught and each.was_interrupted), default=None)
    if stopped_at is not None:
        own = (each.fatal for each in run if each.fatal and each.fatal.time < stopped_at)
        return next(map(_of_error, own), None)
    failures = sorted(filter(None, (process.fatal for process in run)), key=lambda entry: entry.time)
    exits = sorted(filter(None, (process.uncaught for process in run)), key=lambda entry: entry.time)
    silent = [process for process in run if process.exit is None and not process.is_running_here]
    for entry in (*failures, *exits):
        is_its_own = entry.kind != "uncaught" and entry.details.get("type") != "RankFailed"
        if is_its_own or not _ANOTHER_RANK.search(text_in(entry.details, "error")):
            return _of_error(entry)
    if silent:
        return _of_silence(silent)
    return next(map(_of_error, (*failures, *exits)), None)


def _of_error(entry: Entry) -> Diagnosis:
    error = one_line(
        f"{text_in(entry.details, 'error')} {text_in(entry.details, 'note')}".strip() or entry.message, 1500
    )
    error = error.replace(":\\n  ", ": ").replace("\\n  ", "; ").rstrip(".")
    if entry.kind == "uncaught":
        what, advice = "ended with an error from outside its loaders", "See the traceback below."
    else:
        what, advice = "failed in its loader", next(text for sign, text in _AFTER_ERROR if re.search(sign, error))
    cause = f"Rank {entry.rank} {what} at {moment(entry.time)}: {error}."
    return Diagnosis("failed", cause, advice, text_in(entry.details, "traceback"))


def _of_silence(silent: list[Process]) -> Diagnosis:
    first = min(silent, key=lambda process: process.last)
    process = next((each for each in silent if _is_out_of_memory(each)), None)
    process = process or next((each for each in silent if each.last_stall), first)
    others = f", as do {count(len(silent) - 1, 'other')}" * (len(silent) > 1)
    where = "in mid-epoch" if process.is_in_mid_epoch else "between epochs"
    cause = f"The log of rank {process.rank} stops {where} at {moment(process.last)}{others}"
    cause += ", so it was killed or called os._exit"
    if time.time() - process.last < _SILENT_IF_RUNNING and not process.is_local:
        cause += ", unless it is still running on its host"
    if process.vitals is not None and _is_out_of_memory(process):
        room, limit = (size(number_in(process.vitals.details, name) or 0) for name in ("memory_room", "memory_limit"))
        held = size(vitals_of(process.vitals).memory)
        cause += f". Memory had nearly run out: {room} of {limit} was left, and its workers held {held}."
        return Diagnosis("killed", cause, f"Raise the job's memory limit. {_LEAK}")
    if (stall := process.last_stall) is not None:
        cause += f". It was waiting for data: {one_line(stall.message)}"
        advice = _STORAGE if stall.kind == "outage" else _HUNG
        return Diagnosis("killed", cause, advice, text_in(stall.details, "traceback"))
    return Diagnosis("killed", f"{cause}. Its loader was working until then.", _KILLED)


def _is_out_of_memory(process: Process) -> bool:
    details = process.vitals.details if process.vitals is not None else {}
    room, limit = number_in(details, "memory_room"), number_in(details, "memory_limit")
    return room is not None and limit is not None and room < _NEARLY_FULL * limit


def _of_incident(group: Group, outcome: str, opening: str, other_causes: int) -> Diagnosis:
    if group.kind == "quarantine":
        what = _describe_bad_samples(group)
        if other_causes:
            what += f" {count(other_causes, 'more group')} of bad samples {'is' if other_causes == 1 else 'are'} below."
    else:
        span = f" in {duration(group.last - group.example.time)}" * (group.count > 1)
        what = f"Most common incident: {title_of(group)}, {count(group.count, 'time')}{span}."
    cause = f"{opening} {what} First message: {summary_of(group)}"
    advice = _AFTER_INCIDENT.get(f"{group.kind} {group.reason}") or _AFTER_INCIDENT.get(group.kind, "See below.")
    return Diagnosis(outcome, cause, advice)


def _describe_bad_samples(group: Group) -> str:
    action = next(iter(group.actions)) if len(group.actions) == 1 else "quarantined"
    if group.has_unlisted_keys:  # so the distinct samples can't be counted
        return f"{count(group.count, 'time')}, a sample{_of_loader(group)} could not be loaded and was {action}."
    keys = set().union(*group.keys_by_file.values())
    verb = "was" if len(keys) == 1 else "were"
    return (
        f"{count(len(keys), 'sample')} ({show_keys(keys)}){_of_loader(group)} could not be loaded and {verb} {action}."
    )


def _of_loader(group: Group) -> str:
    return f" of {one_line(group.example.loader, 60)}" * bool(group.example.loader)


def title_of(group: Group) -> str:
    reason = f" ({one_line(group.reason, 40)})" * (group.kind in ("quarantine", "restart") and bool(group.reason))
    return TITLES.get(group.kind, one_line(group.kind, 40)) + reason


def summary_of(group: Group) -> str:
    return one_line(group.example.message or text_in(group.example.details, "error"))
