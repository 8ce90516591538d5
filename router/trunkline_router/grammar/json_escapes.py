"""Rewrites a regex so that it matches the same texts as a JSON string writes them, with `\\n` for a line break."""

import json
import re
from dataclasses import dataclass
from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer

ESCAPED = frozenset(['"', "\\", *map(chr, range(0x20))])

_UNESCAPED = r"[^\x22\x5c\x00-\x1f]"
_MEMBER = r"\\.|[^\[\]\\]"
_PARTS = re.compile(
    r"(?P<flags>\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]+))?[:)])"
    r"|(?P<operator>\((?:\?P?<\w+>)?|[)|^$]|\\[AzbB])"
    r"|(?P<repeat>[*+?]|\{[\d, ]+\})"
    rf"|(?P<character>\[\^?\]?(?:{_MEMBER}|\[\^?\]?(?:{_MEMBER})*+\])*+\]"
    r"|\\[pPxuU]\{[^}]*\}|\\[pP]\w|\\x..|\\u.{4}|\\U.{8}|\\.|[^\[])"
    r"|(?P<unknown>.)",
    re.DOTALL,
)


@dataclass(frozen=True, kw_only=True)
class EscapedRegex:
    pattern: str
    characters: frozenset[str]  # The ASCII characters that the original can match.
    # If the original ends in a repeated or optional character, the ASCII ones that can make a match longer.
    extensions: frozenset[str]


def escape_regex(pattern: str) -> EscapedRegex:
    """Rewrite each character or class of a pattern in Rust's syntax. Its groups and repeats stay as they are."""
    parts, scopes = [], [frozenset[str]()]  # The flags in each open group.
    characters = last = extensions = frozenset[str]()
    for part in _PARTS.finditer(pattern):
        text = part[0]
        if part["unknown"] or "x" in (part["on"] or ""):
            raise ValueError("the x flag, and classes that nest more than two deep, cannot be enforced")
        if part["flags"]:
            flags = scopes[-1].union(part["on"]).difference(part["off"] or "")
            scopes[-1:] = [flags] if text.endswith(")") else [scopes[-1], flags]
        elif part["character"]:
            last = _ascii_matches("".join(sorted(scopes[-1])), text)
            characters, extensions, text = characters | last, frozenset(), _escape_character(text, last)
        elif part["repeat"]:
            extensions = frozenset() if re.fullmatch(r"\{\d+\}", text) else last
        elif text.startswith("("):
            scopes.append(scopes[-1])
        elif text == ")":
            scopes.pop()
        parts.append(text)
    return EscapedRegex(pattern="".join(parts), characters=characters, extensions=extensions)


def literal_regex(text: str) -> str:
    return "".join(rf"\x{ord(each):02x}" if each.isascii() and not each.isalnum() else each for each in text)


def _escape_character(text: str, matches: frozenset[str]) -> str:
    if not matches & ESCAPED:
        return text
    escapes = "|".join(literal_regex(json.dumps(each)[1:-1]) for each in sorted(matches & ESCAPED))
    if text == ".":
        return f"(?:{_UNESCAPED}|(?-i:{escapes}))"
    is_single = len(matches) == 1 and not text.startswith(("[", r"\p", r"\P"))
    return f"(?-i:{escapes})" if is_single else f"(?:[{text}&&{_UNESCAPED}]|(?-i:{escapes}))"


@lru_cache(4096)
def _ascii_matches(flags: str, text: str) -> frozenset[str]:
    """Ask llguidance, because Python's regexes have another syntax for classes."""
    matcher = LLMatcher(_bytes(), f"start: /(?{flags}:{text})/", log_level=0)
    bits = int.from_bytes(matcher.compute_bitmask(), "little")
    return frozenset(chr(code) for code in range(128) if bits >> code & 1)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
