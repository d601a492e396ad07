"""Files that an earlier version wrote, which every later one must read."""

from pathlib import Path

DATA = Path(__file__).parent / "data"
STATE_1, STATE_2, VERSION_1 = DATA / "state-1.pt", DATA / "state-2.pt", DATA / "logs-1"
EVENTS, QUARANTINE = next(VERSION_1.glob("*rank1*incidents*")), next(VERSION_1.glob("quarantine-*"))
