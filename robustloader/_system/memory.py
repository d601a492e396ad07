"""How much memory a process has to itself."""

from __future__ import annotations

import re

_MAPPING = re.compile(rb"Private_Clean: +(\d+) kB\nPrivate_Dirty: +(\d+) kB\n(?:.*\n)*?Anonymous: +(\d+) kB")


def private_bytes(pid: int) -> int:
    """Its private anonymous pages: not files, shared memory, or what it inherited and hasn't copied.

    psutil's USS counts mapped files too. This takes milliseconds. 0 if the process is gone.
    """
    try:
        with open(f"/proc/{pid}/smaps", "rb") as file:
            mappings = _MAPPING.findall(file.read())
    except OSError:
        return 0
    return sum(min(int(clean) + int(dirty), int(anonymous)) for clean, dirty, anonymous in mappings) << 10
