"""Tell how many leading folders to drop from a patch's file names, as `patch -p` asks."""

from __future__ import annotations

import os
import re
from pathlib import Path

from vllm_forge.errors import RequestError
from vllm_forge.sources.diffs import Change


def _parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", ".")]


def below(name: str, level: int) -> str:
    parts = _parts(name)
    return "/".join(parts[level:] or parts[-1:])


def are_a_and_b(old: str | None, new: str | None) -> bool:
    return (old or "a/").startswith("a/") and (new or "b/").startswith("b/")


def prefixed(changes: list[Change]) -> list[bool]:
    """Which changes have `a/` and `b/`, or git's mnemonic prefixes, and so lose one folder."""

    def says_so(change: Change) -> bool:
        if change.no_prefix:
            return False
        if change.git:
            return all(re.match("[abciow12]/", name) for name in change.names)
        return are_a_and_b(*(change.names if change.names[1:] else (change.old, change.new)))

    # `git diff --no-index --no-prefix a b` names a new file `b/FILE` on both sides.
    some = any(map(says_so, changes))
    return [says_so(c) or (some and c.no_prefix and are_a_and_b(c.old, c.new)) for c in changes]


def unclear(change: Change, patch: str) -> RequestError:
    return RequestError(
        f"Line {change.line} of {patch} names {change.new or change.old}, "
        "and it is not clear how many leading folders to drop.",
        "Start the names with a/ and b/ and then the path in the source, as `git diff` does.",
    )


def _stated(change: Change) -> int:
    """The level from which both names are the same."""
    old, new = change.names[0], change.names[-1]
    return next((n for n in range(len(_parts(new))) if below(old, n) == below(new, n)), 0)


def _reach(name: str, level: int, tree: Path) -> int:
    """How far along the name the tree has its folders, or 0 if it has none of them."""
    parts = _parts(name)
    ends = range(level + 1, len(parts))
    return max((end for end in ends if tree.joinpath(*parts[level:end]).is_dir()), default=0)


def levels(changes: list[Change], tree: Path, patch: str) -> list[int]:
    """The level for the changes without a prefix, then the others at which their files exist."""
    made: set[str | None] = set()
    added, edited = [], []
    for change, known in zip(changes, prefixed(changes), strict=True):
        if not known and not change.old:
            added.append(change)
        elif not known and change.old not in made:
            edited.append(change)
        made.add(change.new)
    if not (rest := edited + added):
        return [1]
    names = [change.new or change.old or "" for change in rest]
    possible = range(min(len(_parts(name)) for name in names))
    reach = [sum(_reach(name, level, tree) for name in names) for level in possible]
    if all(change.no_prefix for change in rest) and reach[0]:
        return [0]

    def exists(change: Change, level: int) -> bool:
        names = (change.old,) if change.verb else (change.old, change.new)
        paths = [below(name, level) for name in names if name]
        return any(".." not in _parts(path) and os.path.lexists(tree / path) for path in paths)

    if edited:
        possible = range(max(len(_parts(name)) for c in edited for name in c.names))
        found = [n for n in possible if all(exists(change, n) for change in edited)]
        if not found:  # the level that fits best gives the best message
            stated = _stated(edited[0])
            return [max(possible, key=lambda n: (sum(exists(c, n) for c in edited), n == stated))]
    else:  # only the folders of new files can tell
        found = [reach.index(max(reach)) if any(reach) else possible[-1]]
    paths = (_parts(name) for change in edited for name in change.names)
    dropped = {tuple(parts[:level]) for parts in paths for level in range(len(parts) + 1)}
    for change in added:
        level = max(found[0], _stated(change))
        if (
            tuple(_parts(change.names[-1])[:level]) not in dropped
            if edited
            else found != [_stated(change)]
        ):
            raise unclear(change, patch)
    same = all(change.names[0] == change.names[-1] and change.new for change in edited)
    return found[:1] if same and found[0] == 0 else found
