"""Files that an earlier version wrote, which every later one must read."""

from pathlib import Path

DATA = Path(__file__).parent / "data"
STATE_1, STATE_2, STATE_3 = (DATA / f"state-{version}.pt" for version in (1, 2, 3))
VERSION_1 = DATA / "logs-1"
EVENTS, QUARANTINE = next(VERSION_1.glob("*rank1*incidents*")), next(VERSION_1.glob("quarantine-*"))
