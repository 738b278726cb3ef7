"""The first real error in a log: not a wrapper that only passes on another process's failure."""

import re
from dataclasses import dataclass
from itertools import islice

from backends.logs.text import EXCEPTION, Block, Hit, Mask

#: A Python exception, and what native code says as it dies.
CLUES = (
    r"error(?<=\werror)(:|\n|$)",
    r"exception:",
    r"errors\.outofresources: ",
    r"exc\.unsupported: ",
    r"what\(\): ",
    r"fatal python error",
    r"segmentation fault",
    r"caught signal \d",
    r"\] check failed: ",
)
#: Where there is none of those, any line that calls itself an error.
LOOSE_CLUES = (
    r"error(?<![a-z]error)([:\]|]| while)",
    r"error(?<!\werror) \d\d-\d\d ",
    r"nccl warn",
    r"fatal(?<!\wfatal)\b",
)
#: Messages that only pass on a failure, or follow from one.
WRAPPER = re.compile(
    r"engine ?core (initialization failed|encountered|failed to start)|engine ?dead|engine process failed"
    r"|workerproc|worker proc|executor failed|background loop|see (the )?(stack trace|root cause)"
    r"|failed to be inspected|error raised in subprocess|error in inspecting model|server (process )?exited"
    r"|childfailederror|processraisedexception|raytaskerror\S* ray::|actordiederror|rayactorerror"
    r"|calledprocesserror|cancellederror|error: cancelled|eoferror|brokenpipeerror|signalexception"
    r"|(hit|got|raised|with|to) an exception|following (error|exception)|above exception|(original|task) exception"
    r"|(backendcompilerfailed|inductorerror|internaltorchdynamoerror)[^:]*: *(backend=\S+ raised:)?$"
    r"|^(\w+\.)*(timeouterror|runtimeerror|exception):?$|applicai?ti?on exception|inner error!"
    r"|initialization failed\. please see the error|rank \d+ scheduler is dead|main process disappeared"
    # A server answers these to its client, and goes on.
    r"|maximum context length|longer than the (maximum model|model's context)|vllmvalidationerror|chat.template is no"
    r"|traceback \(most|^file \"",
    re.IGNORECASE,
)
#: Words by which a program says that it goes on.
CARRIES_ON = re.compile(
    rb"ignor(e|ing) |fall(ing|s) back|fall ?back to|retrying|skipping|will be disabled|silence this warning|dlerror"
    rb"|failed to import triton kernels|is ignored|\): ignored\.|cannot use fa version|failed call to cuinit"
    rb"|error retrieving (safetensors|file list)|error getting commit|can be ignored"
)
CODE = re.compile(r"\b(except|raise|class|import|def|if|return)\b[^:]*$")
NAME_AT_END = re.compile(r"[\w.]*$")
PREFIX = re.compile(r"^.{0,200}?\w\.py:\d+\] |^(\s*(\([^()]{0,80}\)|\[[^\[\]]{0,80}\]:?))+")
END_OF_JSON = re.compile(r'\s*",\s*"\w+":.*|\s*"}$')
FRAME = re.compile(r'File "(?P<folder>[^"]*/)?(?P<file>[\w.-]+)", line (?P<line>\d+), in (?P<function>[\w<>]+)')
ON_PURPOSE = re.compile(r"\b(raise [\w.]+\(|assert\b)")
NEXT_FAILURE = re.compile(r"\w(Error|Exception): |Traceback ")
#: How many lines one error's message may have.
MESSAGE_LINES = 12
#: How far back a traceback's last frames are looked for.
TRACEBACK = 800
#: A shorter message says nothing, and a longer one is cut.
SHORTEST, LONGEST = 8, 500
#: How far before a match a keyword of source code may stand, and how far the start of an exception's name.
CODE_REACH, NAME_REACH = 80, 100
#: In a block with more wrappers than this, looking further costs more than it is likely to find.
MOST_TRIED = 2000


@dataclass(frozen=True)
class FirstError:
    hit: Hit
    #: The innermost frame of its traceback, if it has one.
    frame: str = ""
    #: That frame as `path:function`, if a `raise` or an `assert` with a message stands there.
    raised_in: str = ""

    def shown(self, mask: Mask) -> str:
        return message(self.hit, mask)[:LONGEST] + self.frame

    def is_earlier_than(self, other: Hit) -> bool:
        """Whether the other belongs to a later failure, and not to this one's message or to what came before it."""
        if other.line_start <= self.hit.start:
            return False
        if other.start < self.hit.end or other.end > self.hit.end + len(self.hit.after):
            return True
        _, _, between = self.hit.after[: other.end - self.hit.end].partition("\n")
        return between.count("\n") > MESSAGE_LINES or NEXT_FAILURE.search(between) is not None


def first_error(block: Block, clues: tuple[str, ...], start: int = 0) -> FirstError | None:
    found = filter(None, (first_of(block, clue, start) for clue in clues))
    hit = min(found, key=lambda hit: hit.start, default=None)
    return with_its_frame(hit, block) if hit else None


def with_its_frame(hit: Hit, block: Block) -> FirstError:
    at = hit.start - block.offset
    traceback = block.text[max(0, at - TRACEBACK) : at].decode()
    frames = list(FRAME.finditer(traceback))
    if not frames:
        return FirstError(hit)
    frame = frames[-1].groupdict("")
    is_check = ON_PURPOSE.search(traceback, frames[-1].end()) and hit.match.endswith(":")
    raised_in = "{folder}{file}:{function}".format(**frame) if is_check else ""
    return FirstError(hit, " (at {file}:{line}, in {function})".format(**frame), raised_in)


def first_of(block: Block, clue: str, start: int) -> Hit | None:
    for match in islice(block.matches(clue), MOST_TRIED):
        at = match.start()
        if at < start or carries_on(block, at):
            continue
        hit = block.hit(at, at + len(match[0].rstrip()))
        said = message(hit, str)
        if CODE.search(hit.before[-CODE_REACH:]) or WRAPPER.search(said[:LONGEST]):
            continue
        if len(said) >= SHORTEST:
            return hit
    return None


def carries_on(block: Block, at: int, *, whole_line: bool = True) -> bool:
    words = block.line_before(at) + (block.line_after(at) if whole_line else b"")
    return bool(CARRIES_ON.search(words.lower())) or is_at_shutdown(block, at)


def is_at_shutdown(block: Block, at: int) -> bool:
    """Whether this is in a traceback that Python only reports, from a destructor or an exit handler."""
    line_start = at - len(block.line_before(at))
    heading = block.text.rfind(b"Exception ignored ", max(0, at - TRACEBACK), line_start)
    return heading >= 0 and not EXCEPTION.search(block.text, heading, line_start)


def message(hit: Hit, mask: Mask) -> str:
    """An error from its name on, without what the logger put around it."""
    name = NAME_AT_END.findall(hit.before[-NAME_REACH:])[0]
    rest = hit.match + hit.after.partition("\n")[0]
    line = name + rest if name else PREFIX.sub("", hit.before + rest)
    return " ".join(END_OF_JSON.sub("", mask(line)).split())
