"""A log as plain text, block by block, and the search for a clue in it."""

import re
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

Mask = Callable[[str], str]

BLOCK = 2**20
#: Each block is searched with the end of the one before, which is longer than any clue.
OVERLAP = 4096
#: How far a line's level may stand before a match.
REACH = 400
#: How much of its line an excerpt shows before a match, and after it.
SHOWN_BEFORE, SHOWN_AFTER = 100, 120
#: How far into its line a level may stand, and how far before a request's text the words that announce it.
HEADING = 120

COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
# What is left of a colour in a pasted log.
PASTED_COLOUR = re.compile(rb"\[[013][0-9;]{0,8}m")
# As JSON and Python write them. An escaped newline does not end the line, whose level holds for what it quotes.
ESCAPES = {rb"\u001b": b"\x1b", rb"\x1b": b"\x1b", rb"\u003c": b"<", rb"\u003e": b">", rb"\u0026": b"&"}
ESCAPES |= {rb"\"": b'"', rb"\'": b"'", rb"\n": b" ", rb"\r": b" ", rb"\t": b" "}
# Every clue is ASCII. Dropping the rest disposes of stray bytes, and keeps evidence safe to print.
STRAY = bytes(set(range(256)) - set(string.printable.encode()) - {0x1B})
NO_BREAK_SPACE = "\xa0".encode()
SPACING = bytes.maketrans(b"\t\r\v\f", b" \n\n\n")
# Without digits, hex ids and punctuation, a megabyte of log has few distinct lines and fewer distinct words.
VARYING = bytes(set(range(256)) - set(b" \nghijklmnopqrstuvwxyz"))
# These three take all but the literal words out of a clue.
ESCAPE_OR_SET = re.compile(r"\\.|\[(\\.|[^\]])+\]")
INNER_GROUP = re.compile(r"\([^()]*\)")
NOT_LITERAL = re.compile(r".([?*]|\{[\d,]+\})\??|[.+?^$]")
#: What vLLM and SGLang put before a client's text or the model's answer, and what they put after it.
REQUEST_MARKS = {b": prompt: ": b", params: ", b": output: ": b", finish_reason: ", b": obj=": b"\n"}
REQUEST = re.compile(rb"Received request |Request \S+ details|Generated response |Receive$|Finish$")

LEVEL = re.compile(
    rb"(?P<error>\b(?:ERROR|CRITICAL|FATAL|NCCL WARN|Traceback)\b)"
    rb"|(?P<info>\bINFO\b)|(?P<warning>\b(?:DEBUG|WARNING|WARN)\b|Warning:|\[(W |warn)|\b[WI] (::|tensorflow|external))"
)
#: A line of information that holds one of these may relay an error.
ERROR_MARKS = (b"rror: ", b"ERROR", b"Exception: ", b"Traceback", b"FATAL")
EXCEPTION = re.compile(rb"\w(Error|Exception): ")
ERROR_NAME = re.compile(rb"\w{0,40}(Error|Exception): ")
NEXT_LINE = re.compile(rb"\n *[^\s`]")
DIGITS = string.digits.encode()
SOURCE_CODE = re.compile(rb"""\b(raise [\w.]+\(|assert [^"']*, \(?)\s*f?["'][^"']*$""")


@dataclass(frozen=True)
class Hit:
    """A match, with the start of its line and the text that follows it."""

    start: int
    line_start: int
    before: str
    match: str
    after: str

    @property
    def end(self) -> int:
        return self.start + len(self.match)

    def passage(self, mask: Mask) -> str:
        """The match with what may belong to the same message."""
        text = mask(self.before + self.match + self.after)
        return text[max(0, self.place_in(text, mask) - REACH) :]

    def excerpt(self, mask: Mask) -> str:
        """The match with as much of its line as helps."""
        line = mask(self.before + self.match + self.after.partition("\n")[0])
        at = self.place_in(line, mask)
        before, rest = line[:at], line[at : at + len(self.match) + SHOWN_AFTER]
        if at >= SHOWN_BEFORE:
            whole_words = before[-SHOWN_BEFORE:].partition(" ")[2]
            before = f"... {whole_words}"
        return " ".join((before + rest).split())

    def place_in(self, masked: str, mask: Mask) -> int:
        # Masking moves the match, and may even hide a part of it.
        return masked.find(self.match) if self.match in masked else len(mask(self.before))


class Sieve:
    """Rules a clue out by the words of a text, which is many times quicker than searching the text for it."""

    def __init__(self, lower: bytes) -> None:
        self.knows = cache(vocabulary(lower).__contains__)
        self.holds = cache(lower.__contains__)

    def passes(self, clue: str) -> bool:
        skeletons, words = required(clue)
        return all(map(self.knows, skeletons)) and all(map(self.holds, words))


class Block:
    """A stretch of a log, without colours, escapes and stray bytes."""

    def __init__(self, text: bytes, offset: int) -> None:
        self.text, self.offset = text, offset
        self.lower = text.lower()
        self.all_lines = Sieve(self.lower)
        self.error_lines = Sieve(without_remarks(text).lower())

    def matches(self, clue: str, *, any_level: bool = False) -> Iterator[re.Match[bytes]]:
        """The matches of a clue, leaving out those in remarks, warnings and quoted source code unless told not to."""
        sieve = self.all_lines if any_level else self.error_lines
        if not sieve.passes(clue):
            return
        for match in compiled(clue).finditer(self.lower):
            if any_level or not self.is_aside(match.start()):
                yield match

    def line_before(self, at: int, reach: int = REACH) -> bytes:
        start = max(0, at - reach)
        return self.text[max(start, self.text.rfind(b"\n", start, at) + 1) : at]

    def line_after(self, at: int) -> bytes:
        return self.text[at : at + REACH].partition(b"\n")[0]

    def lines_follow(self, at: int) -> bool:
        return NEXT_LINE.search(self.text, at) is not None

    def is_aside(self, at: int) -> bool:
        # The name of an exception may stand at the match itself.
        name = ERROR_NAME.match(self.text, at)
        before = self.line_before(name.end() if name else at)
        # Without their digits, most lines start alike and share one cached answer.
        return is_aside(before.translate(None, DIGITS))

    def hit(self, start: int, end: int) -> Hit:
        before = self.line_before(start, OVERLAP).decode()
        return Hit(
            start=self.offset + start,
            line_start=self.offset + start - len(before),
            before=before,
            match=self.text[start:end].decode(),
            after=self.text[end : end + OVERLAP].decode(),
        )


def overlap(raw: bytes) -> bytes:
    """The end of a block, to be read again. It starts with a whole line where it can, so that its level is known."""
    end = raw[-2 * OVERLAP :]
    spare = max(0, len(end) - OVERLAP)
    return end[end.rfind(b"\n", 0, spare) + 1 :]


def blocks(chunks: Iterable[bytes]) -> Iterator[Block]:
    tail, offset = b"", 0
    for chunk in chunks:
        raw = tail + chunk
        text = plain(raw)
        yield Block(without_requests(text), offset)
        tail = overlap(raw)
        offset += len(text) - len(plain(tail))


def plain(raw: bytes) -> bytes:
    text = raw.replace(NO_BREAK_SPACE, b" ").translate(SPACING, STRAY)
    if b"\\" in text:
        for escape, character in ESCAPES.items():
            text = text.replace(escape, character)
    return PASTED_COLOUR.sub(b"", COLOUR.sub(b"", text)).replace(b"\x1b", b"")


def without_requests(text: bytes) -> bytes:
    """With spaces for the text of logged requests, which may quote any error and has too many words to sieve."""
    blanked = bytearray(text)
    for opening, closing in REQUEST_MARKS.items():
        start = text.find(opening)
        while start >= 0:
            end = start + len(opening)
            if REQUEST.search(text, max(0, start - HEADING), start):
                line_end = found_or(text.find(b"\n", start), len(text))
                end = found_or(text.find(closing, start, line_end), line_end)
                blanked[start:end] = b" " * (end - start)
            start = text.find(opening, max(end, start + 1))
    return bytes(blanked)


def found_or(place: int, otherwise: int) -> int:
    return place if place >= 0 else otherwise


def without_remarks(text: bytes) -> bytes:
    """Without the lines that are plainly information, which is nearly all of a long log."""
    lines = text.split(b"\n")
    kept = [line for line in lines if line.find(b"INFO", 0, HEADING) < 0]
    for mark in ERROR_MARKS:
        if mark in text:  # One test of the whole text spares one of each line.
            kept += [line for line in lines if mark in line]
    return b"\n".join(kept)


@lru_cache(1024)
def is_aside(before: bytes) -> bool:
    """Whether a line that starts so goes on as a remark, a warning or quoted source code."""
    if SOURCE_CODE.search(before):
        return True
    levels = list(LEVEL.finditer(before))
    if not levels or levels[-1]["error"]:
        return False
    # A launcher relays its child's output as information. An engine reports an exception that it caught as a warning.
    return not (levels[-1]["info"] and EXCEPTION.search(before, levels[-1].end()))


def vocabulary(lower: bytes) -> bytes:
    """A text's distinct words."""
    lines = set(lower.translate(None, VARYING).split(b"\n"))
    return b" ".join(set(b" ".join(lines).split()))


@cache
def required(clue: str) -> tuple[list[bytes], list[bytes]]:
    """The words that every match of a clue holds, longest first: as a vocabulary has them, and as they are."""
    literal = ESCAPE_OR_SET.sub(" ", clue)
    while "(" in literal:
        literal = INNER_GROUP.sub(" ", literal)
    words = sorted(NOT_LITERAL.sub(" ", literal).encode().split(), key=len, reverse=True)
    return [word.translate(None, VARYING) for word in words], words


@cache
def compiled(clue: str) -> re.Pattern[bytes]:
    return re.compile(spaced(clue).encode())


def spaced(clue: str) -> str:
    return clue.replace(" ", r"\s{0,40}")
