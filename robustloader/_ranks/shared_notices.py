"""One key in torch's store, on which ranks post that their loader failed and that they are exiting."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from .._platform import torch_internals

_KEY = "failures"
_MOST_POSTS = 16


class Post(NamedTuple):
    rank: int
    cause: str
    exiting: bool
    collectives: dict[str, int] = {}  # how many it had started as it left, in each of its groups


class SharedNotices:
    """Both methods raise RuntimeError if the store's host has gone."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def read(self) -> list[Post]:
        return _parse(torch_internals.peek(self._store, _KEY))

    def post(self, post: Post) -> None:
        seen = b""
        while True:
            others = sorted((each for each in _parse(seen) if each.rank != post.rank), key=lambda each: each.exiting)
            wanted = json.dumps([*others[-_MOST_POSTS:], post])
            seen = self._store.compare_set(_KEY, seen.decode(), wanted)
            if seen.decode() == wanted:
                return


def _parse(content: bytes) -> list[Post]:
    return [Post(*each) for each in json.loads(content or b"[]")]
