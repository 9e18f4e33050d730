"""Parses lists of nodes in the forms that people type or paste."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

from train_exporter.model.errors import CommandError
from train_exporter.settings import DEFAULT_PORT, parse_address

MOST_TARGETS = 20_000
_QUOTES = str.maketrans("", "", "\"'`\u201c\u201d\u2018\u2019")
_NUMBERS = r"\[([0-9, -]+)\]"


@dataclass(frozen=True)
class Target:
    host: str
    port: int = DEFAULT_PORT
    scheme: str | None = None  # "http" or "https", if the user wrote one
    discovered: bool = False  # found on this machine rather than named, so it is never sent the token

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_targets(words: Sequence[str]) -> list[Target]:
    """Takes commas or spaces, URLs, IPv6 addresses and Slurm node lists such as `gpu-[01-16,20]`."""
    text = " ".join(words).translate(_QUOTES).lower()
    # Strip the brackets of a Python, JSON or YAML list, but not those of an IPv6 address or of a range of numbers.
    listed = re.fullmatch(r"\s*\[(.*[, ].*|(?=.*[a-z.])(?:https?:)?[^:]*(?::\d+/?)?)\]\s*", text, re.DOTALL)
    if listed and not re.match(r"[^\[]*\]", listed[1]):
        text = listed[1]
    targets: dict[tuple[str, int], Target] = {}
    for word in re.findall(r"(?:\[[^\[\]]*\]|[^\s,;])+", text):
        if word.isdecimal() and any(host != "127.0.0.1" for host, _ in targets):
            raise CommandError(f"{word!r} follows a host; join a host and its port with a colon, as in gpu-1:{word}")
        for expanded in islice(_expanded(word), MOST_TARGETS + 1):
            target = parse_target(expanded)
            targets.setdefault((target.host, target.port), target)
        if len(targets) > MOST_TARGETS:
            raise CommandError(f"{word!r} makes more than {MOST_TARGETS} targets")
    if not targets:
        raise CommandError("the list of targets is empty; is the variable that should hold it set?")
    return list(targets.values())


def parse_target(word: str) -> Target:
    scheme = re.match(r"(https?)://", word)
    address = re.sub(r"/(metrics|snapshot|healthz)?/?$", "", word)
    try:
        host, port = parse_address(address)
        if host is None or host in ("", "0.0.0.0", "::"):
            host = "127.0.0.1"
        host.encode("idna")  # raises if it cannot be a host name
    except ValueError:
        shown = re.sub(r"[^/]*@", "", word)[:100]
        raise CommandError(
            f"{shown!r} is not a target: give HOST, HOST:PORT, [IPV6]:PORT or a node list such as gpu-[01-16], "
            "with a port from 1 to 65535 and no user name"
        ) from None
    return Target(host, port or DEFAULT_PORT, scheme[1] if scheme else None)


def _expanded(word: str) -> Iterator[str]:
    pieces = re.split(_NUMBERS, word)  # the odd pieces are the insides of brackets
    choices = [_numbers(piece, word) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    return ("".join(parts) for parts in product(*choices))


def _numbers(ranges: str, word: str) -> list[str]:
    numbers: list[str] = []
    for part in re.split(r"[, ]+", re.sub(r" *- *", "-", ranges.strip())):
        found = re.fullmatch(r"([0-9]{1,12})(?:-([0-9]{1,12}))?", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise CommandError(f"{word!r} has the range {part!r}; write ranges from low to high, as in gpu-[01-16,20]")
        first, last = int(found[1]), int(found[2] or found[1])
        if len(numbers) + last - first >= MOST_TARGETS:
            raise CommandError(f"{word!r} makes more than {MOST_TARGETS} targets")
        numbers += (str(number).zfill(len(found[1])) for number in range(first, last + 1))
    return numbers
