"""Reading event logs and saved quarantines, whatever has happened to them."""

import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from old_files import EVENTS, QUARANTINE, VERSION_1

from robustloader._observe import event_file, json_lines, quarantine_file
from robustloader._observe.json_lines import DEEPEST, LONGEST_LINE, Refused
from robustloader._tools.report.account import account_of
from robustloader._tools.report.tally import Tally
from robustloader._tools.report.text import as_text


def read(path):
    problems = []
    if path.suffix == ".jsonl":
        return list(event_file.read(str(path), problems.append)), problems
    records = []
    try:
        records.extend(line.content for line in quarantine_file.read(str(path), problems.append) if line.content)
    except Refused as refusal:
        problems.append(refusal.problem)
    return records, problems


@pytest.fixture(params=[EVENTS, QUARANTINE], ids=["events", "quarantine"])
def clean(request):
    return request.param


@pytest.fixture
def reread(clean, tmp_path):
    def write_and_read(content):
        path = tmp_path / f"日本 é{clean.suffix}"
        path.write_bytes(content)
        return read(path)

    return write_and_read


def test_version_1_opens_whole():
    account = account_of(Tally(str(VERSION_1)))
    lines = sum(len(path.read_bytes().splitlines()) for path in VERSION_1.glob("*.jsonl"))
    assert (account["events"], account["problems"], account["ranks"]) == (lines, [], [0, 1])
    assert account["likely_cause"].startswith("Rank 1 failed") and "TooManyBadSamples" in account["likely_cause"]
    header, *saved = read(QUARANTINE)[0]
    assert (header.dataset, header.length) == ("Clips", 400)
    assert {each.record.key: each.record.reason for each in saved} == {
        **{21: "crash", 60: "none", 101: "error", 250: "hang", 333: "error"}
    }
    assert "clip-é-101" in next(each.record.error for each in saved if each.record.key == 101)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\n \n" + data.replace(b"\n", b"\n\t\n\n"),
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.rstrip(),
        lambda data: data + b"\0" * 4096,
    ],
    ids=["crlf", "cr", "blank", "bom", "utf-16", "no-newline", "zeroed-tail"],
)
def test_other_ways_of_saving_read_the_same(clean, reread, change):
    assert len(read(clean)[0]) > 4 and reread(change(clean.read_bytes())) == (read(clean)[0], [])


def test_a_last_line_cut_at_any_byte_is_passed_over(clean, reread):
    """That is how a killed process leaves its events. A quarantine is saved whole, so there it is named."""
    data = clean.read_bytes()
    named = [len(data.splitlines()) + 1] if clean == QUARANTINE else []
    last = next(line for line in data.splitlines() if not line.isascii())
    for length in range(1, len(last)):
        records, problems = reread(data + last[:length])
        assert (records, [problem.line for problem in problems]) == (read(clean)[0], named), length


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"key": 1, "reason"', "not JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"key": "\xe9"}', "not UTF-8"),
        (b"__import__('os').abort()", "not JSON"),
        (b'{"key": "' + b"x" * 3 * LONGEST_LINE + b'"}', f"longer than the limit of {LONGEST_LINE}"),
        (b'{"key": ' + b"[" * 100_000, f"deeper than the limit of {DEEPEST}"),
    ],
    ids=["cut", "list", "latin-1", "code", "long", "deep"],
)
def test_damage_names_its_line_and_the_rest_is_read(clean, reread, line, words):
    lines = clean.read_bytes().splitlines()
    for at in (0, 3):
        records, (problem,) = reread(b"\n".join([*lines[:at], line, *lines[at:]]))
        assert records == read(clean)[0] and f"é{clean.suffix}:{at + 1}: " in str(problem) and words in problem.text


def test_a_mistake_in_the_last_line_is_not_taken_for_a_cut(clean, reread):
    assert len(reread(clean.read_bytes() + b"{'key': 1, 'reason': 'crash'}")[1]) == 1


def test_a_newer_version_is_refused_at_once(clean, reread):
    records, (problem,) = reread(clean.read_bytes().replace(b'"version": 1', b'"version": 2'))
    assert not records and "format version 2" in problem.text


def test_a_line_with_no_end_is_not_read_to_its_end(clean, tmp_path):
    path = tmp_path / clean.name
    with open(path, "wb") as file:
        file.truncate(1 << 40)  # sparse
    assert "far longer than the limit" in read(path)[1][0].text


def test_a_file_of_another_program_is_named_once(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text('{"loss": 1}\n' * 1000)
    assert [problem.text for problem in read(path)[1]] == ["it is not a robustloader event log"]


TEXT = st.text(max_size=8) | st.sampled_from(["\x1b[2J", "\ud800", "crash", "dict", "path", "vitals", "failure", "end"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.just(10**400) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=5,
)


def assert_survives(folder, name, content):
    (path := folder / name).write_bytes(content)
    account = account_of(Tally(str(folder)))
    json.dumps(account, allow_nan=False)
    assert all(line.isprintable() for text in as_text(account) for line in text.split("\n"))
    return read(path)[0]


@pytest.mark.parametrize(
    "path", [*sorted(VERSION_1.glob("*rank1*")), QUARANTINE], ids=["incidents", "routine", "saved"]
)
@settings(max_examples=250)
@given(data=st.data())
def test_fuzzing_spoils_only_the_line_that_it_touches(path, tmp_path, data):
    lines = path.read_bytes().splitlines()
    at = data.draw(st.integers(path == QUARANTINE, len(lines) - 1))
    if data.draw(st.booleans()):
        start = data.draw(st.integers(1, len(lines[at])))
        noise = data.draw(st.binary(max_size=6))
        spoilt = lines[at][:start] + noise + lines[at][start + data.draw(st.integers(0, 30)) :]
    else:
        record = json.loads(lines[at])
        holder = data.draw(st.sampled_from([record, record.get("details") or record]))
        holder[data.draw(st.sampled_from(sorted({*holder, "key", "after"})))] = data.draw(JSON)
        spoilt = json.dumps(record).encode()
    found = assert_survives(tmp_path, path.name, b"\n".join([*lines[:at], spoilt, *lines[at + 1 :]]))
    if b'"version": 1,' in spoilt or b'"version"' not in spoilt:
        others = assert_survives(tmp_path, path.name, b"\n".join([*lines[:at], *lines[at + 1 :]]))
        assert all(record in found for record in others)


@given(st.binary(max_size=200) | st.text('{}[]":,\\\n1\ufeff').map(str.encode))
def test_any_bytes_can_be_read(tmp_path, content):
    assert not assert_survives(tmp_path, "a.jsonl", content) + assert_survives(tmp_path, "quarantine-a.txt", content)


@given(st.recursive(st.integers() | st.text() | st.binary(), lambda inner: st.lists(inner).map(tuple), max_leaves=5))
def test_a_key_comes_back_as_it_was(key):
    assert json_lines.decode(json.loads(json.dumps(json_lines.encode(key)))) == key
