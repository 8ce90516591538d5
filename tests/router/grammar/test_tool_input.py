"""A tool's input follows its grammar, in every tool call format."""

import json
import random
import re

import pytest

from tests.support.chat_bench import ASK, bench, parse
from tests.support.chat_models import ALL_NAMES, format_calls
from trunkline_protos.errors import TrunklineError
from trunkline_protos.v1.inference_pb2 import GenerateRequest

# Lines of any text, each ended by a line break, as in the patches of coding agents.
EDITS = """
start: "BEGIN" LF edit+ "END" LF?  // A comment.
?edit: "@ " path LF line* -> file
    | "drop"i " " ("0".."9")~1..2 LF
path: /(.+)/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
EDITS_REGEX = r"BEGIN\n(@ .+\n([+-].*\n)*|(?i:drop) [0-9]{1,2}\n)+END\n?"
LISTS = """
start: item
item: NUMBER | WORD | "(" item ("\\n" item)* ")"
WORD: /"[a-z]*"/
%import common.INT -> NUMBER
"""
SUMS = 'start: INT ("+" INT)*\n%import common (INT, WS)\n%ignore WS'
KINDS = ["hermes", "qwen3_coder", "glm45", "gemma4"]  # JSON, a closing tag that is text or a token, and bare keys.


def request_for(*others, **input_format):
    return GenerateRequest(messages=[ASK], tools=[{"name": "edit", "input_format": input_format}, *others])


def accepted(name, request, texts):
    model, matcher = bench(name), bench(name).matcher(request)
    return [text for text in texts if model.accepts(matcher, format_calls(name, ("edit", {"input": text})))]


@pytest.mark.parametrize("name", ALL_NAMES)
def test_a_call_is_allowed_only_if_its_input_matches(name):
    good = ['BEGIN\n@ a "b".py\n+\tprint("\\n 雪")\n-\nEND', "BEGIN\nDrop 12\n@ </x>\nEND\n"]
    bad = ["", "BEGIN\nEND", "BEGIN\n@ a\nb\nEND", "BEGIN\ndrop 123\nEND", "BEGIN\\n@ a\\nEND", good[1] + "\n"]
    request = request_for(grammar=EDITS)
    assert accepted(name, request, good + bad) == good
    for text in good:
        output = format_calls(name, ("edit", {"input": text}))
        assert parse(bench(name).plan(request), [output]) == ("", "", [("edit", {"input": text})])


@pytest.mark.parametrize("name", KINDS)
def test_mutated_inputs_are_judged_as_a_regex_judges_them(name):
    rng, texts = random.Random(0), []
    for _ in range(150):
        characters = list('BEGIN\n@ a\n+"b\\\n-\ndrop 1\nEND')
        characters[rng.randrange(len(characters))] = rng.choice(["", "\n", "\\", '"', "n", "\t", "\x01", "é", "\n+"])
        texts.append("".join(characters))
    expected = [text for text in texts if re.fullmatch(EDITS_REGEX, text)]
    assert 10 < len(expected) < 140
    assert accepted(name, request_for(grammar=EDITS), texts) == expected
    assert accepted(name, request_for(regex=EDITS_REGEX), texts) == expected


@pytest.mark.parametrize("pattern", [r"[^a]", r"\s", r"\W", r"(?s:.)", r".", r"[\t-#]", r"(?i)[\nq]", r"\x22|\\"])
def test_a_class_matches_the_same_characters_inside_json(pattern):
    texts = [*map(chr, range(128)), "雪"]
    expected = [text for text in texts if re.fullmatch(pattern, text, re.ASCII)]
    assert accepted("hermes", request_for(regex=pattern), texts) == expected


@pytest.mark.parametrize("name", KINDS)
def test_recursion_and_ignored_text(name):
    good = ["1", '(1\n("ab"\n"")\n22)']
    assert accepted(name, request_for(grammar=LISTS), [*good, "(1", "(1 2)", '"A"']) == good
    assert accepted(name, request_for(grammar=SUMS), ["1 +\n2", "1 2", "+"]) == ["1 +\n2"]


@pytest.mark.parametrize("name", KINDS)
def test_text_and_other_tools_stay_free(name):
    other = {"name": "run", "parameters_json": json.dumps({"properties": {"cmd": {"type": "string", "maxLength": 1}}})}
    model = bench(name)
    matcher = model.matcher(request_for(other, grammar=EDITS))
    assert model.accepts(matcher, "Done.")
    assert model.accepts(matcher, "First:" + format_calls(name, ("run", {"wait": 1, "cmd": "[ -f a ]"})))


@pytest.mark.parametrize(
    ("input_format", "problem"),
    [
        ({"grammar": "start: other"}, "other"),
        ({"grammar": "start: %json {}"}, "%json.* is not supported"),
        ({"grammar": 'start: "a" <[2]>'}, "is not supported"),
        ({"grammar": 'start: /.*/ "\\n" start?'}, "ends in a repeat"),
        ({"regex": "(?x) a"}, "x flag"),
        ({"regex": "a" * (1 << 20)}, "the limit is"),
        ({"json_schema": "{}"}, "a regex or a grammar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused(input_format, problem):
    with pytest.raises(TrunklineError, match=problem):
        bench("hermes").matcher(request_for(**input_format))
