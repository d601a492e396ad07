"""The table of a worker's states."""

import inspect

import pytest

from robustloader._engine import pool, worker_state
from robustloader._engine.worker_actions import WorkerActions
from robustloader._engine.worker_state import TRANSITIONS, Action, Event, State

NO_PROCESS = {State.BACKING_OFF, State.REQUESTED}
HAS_PROCESS = {State.RESTORING, State.WORKING, State.LEAVING}
LISTENING = {State.RESTORING, State.WORKING}
CAN_COME_IN = {
    Event.TIME_UP: {State.BACKING_OFF},
    Event.STARTED: NO_PROCESS,  # the supervisor may act before it is asked
    Event.REFUSED: NO_PROCESS,
    Event.SETUP_FAILED: HAS_PROCESS,  # a worker with nothing to restore is WORKING before it has set itself up
    Event.RESTORED: {State.RESTORING},
    Event.SLOW_TO_RESTORE: {State.RESTORING},
    Event.NOT_READY: {State.RESTORING},
    Event.ANSWERED: LISTENING,
    Event.OUTAGE: LISTENING,
    Event.SET_BACK: LISTENING,
    Event.RECYCLED: HAS_PROCESS,  # a process can be stopped for its memory while it sends its last answer
    Event.RETIRED: NO_PROCESS | HAS_PROCESS,
    Event.LEFT: HAS_PROCESS,
    Event.DIED: HAS_PROCESS,
    Event.ALL_REPLACED: set(State),
    Event.GAVE_UP: set(State),
}


def follow(state, *events):
    done = []
    for event in events:
        state, actions = TRANSITIONS[state, event]
        done += actions
    return state, done


def reachable_from(state):
    found, before = {state}, None
    while found != before:
        before = found
        found = found | {after for (state, _), (after, _) in TRANSITIONS.items() if state in before}
    return found


@pytest.mark.parametrize("state", sorted(set(State) - {State.FAILED}), ids=lambda state: state.name)
def test_every_state_is_reachable_until_the_worker_has_failed(state):
    assert reachable_from(state) == set(State)


def test_a_failed_worker_stays_failed():
    assert all(TRANSITIONS[State.FAILED, event] == (State.FAILED, []) for event in set(Event) - {Event.ALL_REPLACED})


def test_giving_up_is_finished_after_an_interruption():
    assert follow(State.FAILED, Event.ALL_REPLACED) == follow(State.WORKING, Event.GAVE_UP)


@pytest.mark.parametrize("action", Action, ids=lambda action: action.value)
def test_every_action_is_used_and_names_a_method(action):
    assert len(inspect.signature(getattr(WorkerActions, action.value)).parameters) == 3  # self, slot and data
    assert any(action in actions for _, actions in TRANSITIONS.values())


def test_no_row_hides_another():
    rows = [(state, event) for states, event, *_ in worker_state._TABLE for state in states]
    assert len(rows) == len(set(rows))


@pytest.mark.parametrize("event", Event, ids=lambda event: event.name)
def test_an_event_has_a_row_wherever_it_can_come(event):
    assert {state for state, each in TRANSITIONS if each is event} == CAN_COME_IN[event] | {State.FAILED}


def test_every_message_from_a_process_is_heard_while_it_works():
    events = {*pool._EVENT_FOR_ANSWER.values(), *pool._EVENT_FOR_MESSAGE.values(), Event.ANSWERED}
    unheard = {event for event in events if (State.WORKING, event) not in TRANSITIONS}
    assert unheard == {Event.STARTED, Event.REFUSED, Event.RESTORED, Event.NOT_READY}


def test_a_link_is_made_with_each_process_and_dropped_with_it():
    for (state, event), (after, actions) in TRANSITIONS.items():
        assert (Action.CONNECT in actions) == (state not in HAS_PROCESS and after in HAS_PROCESS), (state, event)
        if state in HAS_PROCESS:
            assert (Action.DISCONNECT in actions) == (after not in HAS_PROCESS), (state, event)


@pytest.mark.parametrize("before", [[], [Event.RESTORED], [Event.SETUP_FAILED]], ids=["at once", "unasked", "leaving"])
def test_a_worker_that_dies_while_starting_is_blamed_and_replaced(before):
    """Its start is always heard of first, so it has a link, which blame needs."""
    state, done = follow(State.REQUESTED, Event.STARTED, *before, Event.DIED)
    assert (state, done[0], done[-2:]) == (State.BACKING_OFF, Action.CONNECT, [Action.ASSIGN_BLAME, Action.DISCONNECT])
    assert follow(state, Event.STARTED) == (State.RESTORING, [Action.CONNECT])
    assert follow(state, Event.TIME_UP, Event.STARTED) == (State.RESTORING, [Action.ASK_FOR_PROCESS, Action.CONNECT])
    assert follow(state, Event.GAVE_UP) == (State.FAILED, [Action.FAIL_JOBS, Action.DISCONNECT])


def test_a_worker_that_leaves_in_an_outage_is_not_blamed():
    done = [Action.WAIT_FOR_STORAGE, Action.FORGET_IF_RETIRED, Action.DISCONNECT]
    assert follow(State.WORKING, Event.OUTAGE, Event.LEFT) == (State.BACKING_OFF, done)
