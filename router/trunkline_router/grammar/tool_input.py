"""Builds the grammar of a call whose one argument is a string that must match the client's Lark grammar.

llguidance's lexer is greedy and never backs up. So it cannot tell whether a backslash continues a terminal or starts
the next one, and it may read a closing tag as more text. A grammar with no recursion and no `%ignore` therefore becomes
a single terminal, which has neither problem. Any other is refused if it could have one.
"""

import json
import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from trunkline_router.chat.conversation import TOOL_INPUT
from trunkline_router.chat.formats import TaggedArguments
from trunkline_router.grammar.json_escapes import ESCAPED, EscapedRegex, escape_regex, literal_regex
from trunkline_router.grammar.lark import ANY_TEXT, Lark, quoted

_STRING = r'"(?:\\.|[^"\\])*+"'
_TOKENS = re.compile(
    r"(?:[ \t\r]+|(?://|#)[^\n]*|%llguidance\s*\{\s*\}|->[ \t]*[a-z_][\w-]*)"  # These change no text.
    rf"|(?P<range>(?P<low>{_STRING})\s*\.\.\s*(?P<high>{_STRING}))"
    rf"|(?P<string>(?P<text>{_STRING})(?P<ignores_case>i\b)?)"
    r"|(?P<regex>/(?P<pattern>(?:\\.|[^/\\])++)/(?P<flags>[imslux]*))"
    r"|(?P<head>[?!]{0,2}(?P<defined>[A-Za-z_][\w-]*)[ \t]*:)"
    r"|(?P<name>[A-Za-z_][\w-]*)"
    r"|(?P<imports>%import[ \t]+common(?:\.\w+(?:[ \t]*->[ \t]*\w+)?|[ \t]*\([\w, \t]+\)))"
    r"|(?P<ignore>%ignore\b)"
    r"|(?P<operator>[()\[\]|?*+]|\{[\d, ]+\}|~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?)"
    r"|\n|(?P<other>[^\n]{1,20})"
)
# The terminals of Lark's library that can match a character which JSON escapes. The others are imported as they are.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": r"--[^\n]*",
}
_GAP = r"/[ \n]{0,33}/"


def input_grammar(source: str, syntax: dict[str, str] | None, tokens: Mapping[str, int]) -> str:
    """Return the Lark grammar of a call's arguments. `syntax` is as for `arguments_grammar`, or None for JSON."""
    client, lark = _ClientGrammar(source, is_in_json=syntax is None), Lark(tokens)
    pad = after = ""
    if syntax is None:
        opening, close, after = f'"{{" {_GAP} {quoted(json.dumps(TOOL_INPUT) + ":")} " "? "\\""', '"', f'{_GAP} "}}"'
    elif "quote" in syntax:
        opening, close, after = lark.layout(f"{{{TOOL_INPUT}:{syntax['quote']}"), syntax["quote"], '"}"'
    else:
        tags = TaggedArguments(**syntax)
        opening = lark.layout(tags.open + tags.pad, key=TOOL_INPUT, is_string="true")
        pad, close, after = tags.pad, tags.close, lark.layout(tags.after)

    if client.is_regular and syntax is None:
        value = lark.rule(f'{client.start} "\\""', "TEXT")
    elif client.is_regular:
        text = lark.rule(f"{client.start} & ~({ANY_TEXT} {quoted(close)} {ANY_TEXT})", "TEXT")
        value = lark.text_until(text, pad + close)
    else:
        client.check_lexing(ESCAPED if syntax is None else frozenset(), "" if syntax is None else close, tokens)
        pad = "" if any(pad in regex.extensions for regex in client.regexes) else pad  # The input would take it.
        nested = lark.rule(f"%lark {{\nstart: {client.start}\n{client.text}\n}}")
        return lark.text(f"{opening} {nested} {lark.layout(pad + close)} {after}")
    return f"{lark.text(f'{opening} {value} {after}')}\n{client.text}"


class _ClientGrammar:
    """The client's rules under new names. It must already have compiled, so only unsupported syntax is an error."""

    def __init__(self, source: str, is_in_json: bool) -> None:
        self.regexes: list[EscapedRegex] = []
        self._is_in_json = is_in_json
        self._numbers: dict[str, int] = {}
        tokens = [token for token in _TOKENS.finditer(source) if token.lastgroup]
        if other := next((token for token in tokens if token["other"]), None):
            raise ValueError(f"the syntax at {other[0]!r} is not supported in a tool's grammar")
        self.is_regular = _is_regular(tokens)
        self.start = self._name("start")
        self.text = " ".join(part for token in tokens for part in self._rewrite(token))

    def check_lexing(self, escaped: frozenset[str], close: str, tokens: Mapping[str, int]) -> None:
        """Raise if a terminal could take the backslash of an escape that it does not match, or the start of `close`."""
        used = escaped & frozenset().union(*(regex.characters for regex in self.regexes))
        is_text = close and not any(map(close.startswith, tokens))
        for extensions in (regex.extensions for regex in self.regexes):
            if (extensions & used and used - extensions) or (is_text and close[0] in extensions):
                raise ValueError(
                    "in this model's tool call format, a grammar with recursion or %ignore cannot have a regex that "
                    r"ends in a repeat such as .* or \s+; end it with a delimiter, or remove the recursion and %ignore"
                )

    def _name(self, name: str) -> str:
        """In Lark, a name in capitals is a terminal."""
        number = self._numbers.setdefault(name, len(self._numbers))
        return f"INPUT{number}" if self.is_regular or name.isupper() else f"input{number}"

    def _rewrite(self, token: re.Match[str]) -> Iterator[str]:
        match token.lastgroup:
            case "head":
                yield f"\n{self._name(token['defined'])}:"
            case "name":
                yield self._name(token[0])
            case "range":
                yield self._regex(f"[{'-'.join(literal_regex(json.loads(token[end])) for end in ('low', 'high'))}]")
            case "string":
                flags = "(?i)" if token["ignores_case"] else ""
                yield self._regex(flags + text) if (text := literal_regex(_unquoted(token["text"]))) else '""'
            case "regex":
                yield self._regex((f"(?{token['flags']})" if token["flags"] else "") + token["pattern"])
            case "imports":
                names = re.findall(r"\w+", token[0])[2:]
                for name, alias in [names] if "->" in token[0] else zip(names, names, strict=True):
                    if name in _COMMON:
                        yield f"\n{self._name(alias)}: {self._regex(_COMMON[name])}"
                    else:
                        yield f"\n%import common.{name} -> {self._name(alias)}"
            case "ignore":
                yield "\n%ignore"
            case _:
                yield token[0]

    def _regex(self, pattern: str) -> str:
        self.regexes.append(escaped := escape_regex(pattern))
        return f"/{escaped.pattern if self._is_in_json else pattern}/"


def _unquoted(literal: str) -> str:
    """A Lark string is a JSON string that may also have escapes like \\x41."""
    as_json = re.sub(r"\\.", lambda escape: "\\u00" if escape[0] == "\\x" else escape[0], literal)
    return str(json.loads(as_json, strict=False))


def _is_regular(tokens: list[re.Match[str]]) -> bool:
    """Whether every rule can be a terminal."""
    order, rule = TopologicalSorter[str](), ""
    for token in tokens:
        rule = token["defined"] or rule
        if token["name"]:
            order.add(rule, token[0])
    try:
        order.prepare()
    except CycleError:
        return False
    return not any(token["ignore"] for token in tokens)
