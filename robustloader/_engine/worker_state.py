"""A worker's life, as the trainer sees it: for each state and event, the next state and what to do.

    BACKING_OFF ─▶ REQUESTED ──▶ RESTORING ──▶ WORKING ──▶ LEAVING
         ▲                           │            │           │
         └──────── the process has died or left ──┴───────────┘

"A worker" is one worker id, over all the processes that have had it. Any action may find that going on is
no use, and then feeds in GAVE_UP. `_engine/worker_actions.py` has a method for each action.
"""

from __future__ import annotations

from enum import Enum, IntEnum, auto


class State(IntEnum):
    BACKING_OFF = auto()  # there is no process, and one is asked for when the time is up
    REQUESTED = auto()  # a process has been asked for
    RESTORING = auto()  # the process is being taken to where the last one was, and gets no job yet
    WORKING = auto()
    LEAVING = auto()  # the process has said that it will end, and gets no more jobs
    FAILED = auto()  # each of its jobs raises the same error


class Event(IntEnum):
    TIME_UP = auto()
    STARTED = auto()  # the supervisor replaces most dead workers without being asked
    REFUSED = auto()  # the system would not start a process
    SETUP_FAILED = auto()  # unpickling the dataset or `worker_init_fn` raised, or no process fits in the memory budget
    RESTORED = auto()
    SLOW_TO_RESTORE = auto()
    NOT_READY = auto()  # a replacement's stream can't read its first item yet
    ANSWERED = auto()
    OUTAGE = auto()
    SET_BACK = auto()  # a stream's item has failed, and is to be tried again in a new process
    RECYCLED = auto()  # it is making way for a process that has more memory or descriptors left
    RETIRED = auto()  # autotune no longer needs it. It stays in BACKING_OFF until it is needed again.
    LEFT = auto()
    DIED = auto()
    ALL_REPLACED = auto()  # the supervisor and all workers were ended together
    GAVE_UP = auto()


class Action(Enum):
    ASK_FOR_PROCESS = "ask_for_process"
    CONNECT = "connect"
    DISCONNECT = "disconnect"
    TAKE_TURNS = "take_turns"
    SKIP_TURNS = "skip_turns"
    CHECK_RESTORATION = "check_restoration"
    ACCEPT_ANSWER = "accept_answer"
    ASSIGN_BLAME = "assign_blame"
    ASK_TO_LEAVE = "ask_to_leave"
    FORGET_IF_RETIRED = "forget_if_retired"
    REPORT_RECYCLING = "report_recycling"
    NOTE_INTERRUPTION = "note_interruption"
    WAIT_FOR_SYSTEM = "wait_for_system"
    WAIT_IF_IN_OUTAGE = "wait_if_in_outage"
    WAIT_FOR_STORAGE = "wait_for_storage"
    NOTE_SETBACK = "note_setback"
    WAIT_FOR_DATA = "wait_for_data"
    FAIL_JOBS = "fail_jobs"


S, E, A = State, Event, Action
_NO_PROCESS = (S.BACKING_OFF, S.REQUESTED)
_HAS_PROCESS = (S.RESTORING, S.WORKING, S.LEAVING)
_ALIVE = (*_NO_PROCESS, *_HAS_PROCESS)

# fmt: off
_TABLE: list[tuple[tuple[State, ...], Event, State, list[Action]]] = [
    # In these states           on this event      go to          and do this
    ((S.BACKING_OFF,),          E.TIME_UP,         S.REQUESTED,   [A.ASK_FOR_PROCESS]),
    (_NO_PROCESS,               E.STARTED,         S.RESTORING,   [A.CONNECT]),
    (_NO_PROCESS,               E.REFUSED,         S.BACKING_OFF, [A.WAIT_FOR_SYSTEM]),
    ((S.RESTORING,),            E.RESTORED,        S.WORKING,     [A.TAKE_TURNS]),
    ((S.RESTORING,),            E.SLOW_TO_RESTORE, S.RESTORING,   [A.SKIP_TURNS]),
    ((S.RESTORING,),            E.NOT_READY,       S.RESTORING,   [A.WAIT_FOR_DATA]),
    ((S.RESTORING,),            E.ANSWERED,        S.WORKING,     [A.CHECK_RESTORATION]),
    ((S.RESTORING, S.WORKING),  E.SETUP_FAILED,    S.LEAVING,     [A.WAIT_IF_IN_OUTAGE]),
    ((S.RESTORING, S.WORKING),  E.RECYCLED,        S.LEAVING,     [A.REPORT_RECYCLING]),
    ((S.WORKING,),              E.ANSWERED,        S.WORKING,     [A.ACCEPT_ANSWER]),
    ((S.RESTORING, S.WORKING),  E.OUTAGE,          S.LEAVING,     [A.WAIT_FOR_STORAGE]),
    ((S.RESTORING, S.WORKING),  E.SET_BACK,        S.LEAVING,     [A.NOTE_SETBACK]),
    ((S.RESTORING, S.WORKING),  E.RETIRED,         S.LEAVING,     [A.ASK_TO_LEAVE]),
    (_NO_PROCESS,               E.RETIRED,         S.BACKING_OFF, []),
    ((S.LEAVING,),              E.RETIRED,         S.LEAVING,     []),
    ((S.LEAVING,),              E.SETUP_FAILED,    S.LEAVING,     []),
    ((S.LEAVING,),              E.RECYCLED,        S.LEAVING,     []),
    (_HAS_PROCESS,              E.LEFT,            S.BACKING_OFF, [A.FORGET_IF_RETIRED, A.DISCONNECT]),
    (_HAS_PROCESS,              E.DIED,            S.BACKING_OFF, [A.ASSIGN_BLAME, A.DISCONNECT]),
    (_ALIVE,                    E.ALL_REPLACED,    S.REQUESTED,   [A.NOTE_INTERRUPTION, A.DISCONNECT]),
    (_ALIVE,                    E.GAVE_UP,         S.FAILED,      [A.FAIL_JOBS, A.DISCONNECT]),
    ((S.FAILED,),               E.ALL_REPLACED,    S.FAILED,      [A.FAIL_JOBS, A.DISCONNECT]),  # Ctrl-C cut them short
]
# fmt: on

TRANSITIONS: dict[tuple[State, Event], tuple[State, list[Action]]] = {
    **{(State.FAILED, event): (State.FAILED, []) for event in Event},
    **{(state, event): (after, actions) for states, event, after, actions in _TABLE for state in states},
}
