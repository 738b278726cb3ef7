"""One pass over a log, which keeps the first place where each clue stands."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from backends.logs.first_error import CLUES, LOOSE_CLUES, FirstError, carries_on, first_error
from backends.logs.text import Block, Hit, blocks
from backends.signature import Signature

#: An engine that says this has survived whatever it logged before.
READY = (r"application startup complete", r"the server is fired up and ready")
#: So has one that says this, but that counts only once a later error is there to take the earlier one's place.
STARTED = (r"initializing an? (v[01] )?llm engine", r"init torch distributed begin")


class Search:
    def __init__(self, rows: Sequence[Signature], chunks: Iterable[bytes]) -> None:
        self.rows = rows
        #: By a row's id, its first error.
        self.errors: dict[str, Hit] = {}
        #: By clue, what rows need or quote from anywhere in the log.
        self.context: dict[str, Hit] = {}
        #: The first real error since the engine was last ready.
        self.first: FirstError | None = None
        #: For want of that: an earlier one, or a line that calls itself an error.
        self.fallback: FirstError | None = None
        #: The place in the log up to which the engine has survived its errors.
        self.ready = 0
        #: The place of the first line in `STARTED`.
        self.started = 0
        for block in blocks(chunks):
            self.forget_the_survived(block)
            self.find_errors(block)
            self.find_context(block)
            self.find_first(block)
        self.find_by_origin()

    def forget_the_survived(self, block: Block) -> None:
        self.ready = max([self.ready, *places(block, READY)])
        self.started = self.started or min(places(block, STARTED), default=0)
        if self.started > self.ready and first_error(block, CLUES, self.started - block.offset):
            self.ready = self.started
        if self.first and self.first.hit.start < self.ready:
            self.first, self.fallback = None, self.first
        for row in self.rows:
            hit = self.errors.get(row.id)
            if hit and row.survivable and hit.start < self.ready:
                del self.errors[row.id]

    def find_errors(self, block: Block) -> None:
        for row in self.rows:
            known = self.errors.get(row.id)
            if known and known.start < block.offset and not row.last_only:
                continue
            # What stood at the end of the last block is judged again, now that its line is whole.
            self.errors.pop(row.id, None)
            if hit := self.best_hit(row, block):
                self.errors[row.id] = hit

    def best_hit(self, row: Signature, block: Block) -> Hit | None:
        hits = filter(None, (self.first_hit(row, clue, block) for clue in row.clues))
        if row.first_only:
            return min(hits, key=lambda hit: hit.start, default=None)
        # A row's clues stand in the order of how much they tell.
        return next(hits, None)

    def first_hit(self, row: Signature, clue: str, block: Block) -> Hit | None:
        any_level = row.any_level or row.severity == "warning"
        for match in block.matches(clue, any_level=any_level):
            survived = row.survivable and block.offset + match.start() < self.ready
            # The rest of a fatal error's line may well offer a fallback.
            shrugged_off = not (any_level or row.fault) and carries_on(block, match.start(), whole_line=row.survivable)
            too_early = row.last_only and block.lines_follow(match.end())
            if not (survived or shrugged_off or too_early):
                return block.hit(*match.span())
        return None

    def find_context(self, block: Block) -> None:
        for row in self.rows:
            quoted = [detail.clue for detail in row.details if detail.anywhere]
            for clue in (*row.needs, *quoted):
                if hit := self.context.get(clue):
                    self.context[clue] = completed(hit, block)
                elif match := next(block.matches(clue, any_level=True), None):
                    self.context[clue] = block.hit(*match.span())

    def find_first(self, block: Block) -> None:
        if self.first:
            self.first = replace(self.first, hit=completed(self.first.hit, block))
            return
        self.first = first_error(block, CLUES, self.ready - block.offset)
        if not (self.first or self.fallback):
            self.fallback = first_error(block, CLUES) or first_error(block, LOOSE_CLUES)

    def find_by_origin(self) -> None:
        for row in self.rows:
            if row.raised_in and self.first and re.search(row.raised_in, self.first.raised_in):
                self.errors[row.id] = self.first.hit


def places(block: Block, clues: tuple[str, ...]) -> list[int]:
    return [block.offset + match.start() for clue in clues for match in block.matches(clue, any_level=True)]


def completed(hit: Hit, block: Block) -> Hit:
    """A hit at the end of one block, with the rest of its message from the next."""
    if hit.start < block.offset:
        return hit
    return block.hit(hit.start - block.offset, hit.end - block.offset)
