"""The child process that compiles grammars for `checker.py`. It answers each line of JSON with a line of JSON."""

import json
import re
import resource
import sys
import threading
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from trunkline_router.grammar.arguments import arguments_grammar
from trunkline_router.grammar.schemas import enforceable, with_options
from trunkline_router.grammar.tool_input import input_grammar

_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 512 << 10  # Much smaller than a worker thread's stack, so a grammar that passes here is safe there.
_RESULT_BYTES = 16 << 20
_ADVICE = re.compile(r"oneOf constraints are not supported\. Enable .*? with anyOf", re.DOTALL)

_Grammar = dict[str, Any]


def _translate(name: str, kind: str, source: Any) -> _Grammar:
    if kind == "json_schema":
        return {"name": name, "json_schema": with_options(enforceable(source))}
    if kind == "regex":
        return {"name": name, "lark_grammar": f"start: /{regex_to_lark(source, use_ascii='dw')}/"}
    is_gbnf = re.search(r"^[ \t]*root[ \t]*::=", source, re.MULTILINE)
    return {"name": name, "lark_grammar": gbnf_to_lark(source) if is_gbnf else source}


def _validate(grammars: list[_Grammar], lenient: bool = False) -> None:
    """Raise the compiler's errors. Warnings count too, because they mean that a constraint is not enforced."""
    definition, limits = json.dumps({"grammars": grammars}), LLParserLimits(verbose_errors=False)
    has_failed, messages = LLMatcher.validate_grammar_with_warnings(definition, limits=limits)
    # The warning about a missing tokenizer does not apply, because workers have one.
    problem = "; ".join(message for message in messages if not message.startswith("no tokenizer"))
    if problem and (has_failed or not lenient):
        raise ValueError(_ADVICE.sub("the branches of a oneOf may overlap; use anyOf", problem))


def _arguments(name: str, source: dict[str, Any], schema: dict[str, Any], lenient: bool) -> _Grammar:
    if (schema := {"type": "object"} | schema)["type"] != "object":
        raise ValueError("the schema's type must be object")
    schema = enforceable(schema)
    _validate([grammar := {"name": name, "json_schema": with_options(schema, lenient)}], lenient)
    if "syntax" in source:
        text = arguments_grammar(schema, source["syntax"], source["tokens"], lenient)
        _validate([grammar := {"name": name, "lark_grammar": text}], lenient)
    return grammar


def _compile(name: str, kind: str, source: Any) -> _Grammar:
    """Return a part's grammar. A tool that is not strict gets as much of its schema as can be enforced."""
    if kind == "input":
        text = _compile(name, source["kind"], source["text"])["lark_grammar"]  # Errors quote the client's own lines.
        return _compile(name, "grammar", input_grammar(text, source.get("syntax"), source.get("tokens", {})))
    if kind != "arguments":
        _validate([grammar := _translate(name, kind, source)])
        return grammar
    try:
        return _arguments(name, source, source["schema"], lenient=not source["strict"])
    except Exception:
        if source["strict"]:
            raise
        return _arguments(name, source, {}, lenient=True)


def _check(parts: list[tuple[str, str, Any]]) -> tuple[int | None, str]:
    """Return the index of the part that fails and its error, or None and the complete grammar."""
    grammars: list[_Grammar] = []
    for index, (name, kind, source) in reversed(list(enumerate(parts))):
        try:
            if index:
                grammars.insert(0, _compile(name, kind, source))
            else:  # The other parts' warnings have been judged.
                grammars.insert(0, _translate(name, kind, source))
                _validate(grammars, lenient=True)
        except Exception as error:  # The GBNF converter raises a bare Exception.
            return index, str(error) or type(error).__name__
    if len(definition := json.dumps({"grammars": grammars})) > _RESULT_BYTES:
        return 0, f"the grammar cannot be compiled: it grows beyond {_RESULT_BYTES >> 20} MiB"
    return None, definition


def _serve() -> None:
    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(_check(json.loads(line))), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
