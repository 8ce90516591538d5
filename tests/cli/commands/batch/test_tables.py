"""Tables in and out, through the command and a real router whose model repeats its prompt."""

import csv
import datetime
import decimal
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.agent_model import AgentModel
from tests.support.commands import run_batch
from trunkline.commands.batch.tables import output, parquet_file
from trunkline.commands.batch.tables.csv_file import write_csv
from trunkline.commands.batch.tables.inputs import read_table
from trunkline_loadtest.datasets.rows import DatasetSource
from trunkline_loadtest.errors import BenchError

SCHEMA = {
    "type": "object",
    "properties": {
        "stars": {"type": "integer"},
        "price": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "text": {"$ref": "#/$defs/Text"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "error": {"type": "boolean"},
    },
    "required": ["stars", "price", "text"],
    "additionalProperties": False,
    "$defs": {"Text": {"type": "string"}},
}


class Echo(AgentModel):
    def answer(self, prompt):
        return re.findall(r"(?s)<s>user\n(.*?)</s>", prompt)[-1]


@pytest.fixture
async def echo(cluster):
    return await Echo().start(cluster, max_num_seqs=1, max_model_len=256)


@pytest.fixture
def batch(cluster, echo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    async def run(name, content, out, *flags):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        await run_batch(cluster, name, out, *flags)
        return tmp_path / out

    return run


def cells(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


async def test_a_spreadsheets_cells_order_and_delimiter_are_kept(batch, echo):
    given = [
        ["", "Réf", "Avis\ndu client", "answer", "note", "note", "temperature"],
        ["0", "007", 'zèbre; "rayé"\r\nfin', " a ", "1", "2", "25"],
        ["1", "12345678901234567890", "{note}", "", "-1,5", "x\ny", "-3"],
        ["2", "1E5", "", "b", "", "", ""],
    ]
    csv.writer(text := io.StringIO(newline=""), delimiter=";").writerows(given)
    flags = "--prompt-template", "{{{avis du client}}}", "--system", "Be brief."
    out = await batch("in.csv", text.getvalue().encode("cp1252"), "out.csv", *flags)
    added = [
        ["answer_2", "finish_reason", "error"],
        ['{zèbre; "rayé"\nfin}', "stop", ""],
        ["{{note}}", "stop", ""],
        ["", "", "avis_du_client is empty"],
    ]
    assert cells(out, ";") == [old + new for old, new in zip(given, added, strict=True)]
    assert out.read_bytes().startswith(b"\xef\xbb\xbf")
    assert b'\r\n1;"12345678901234567890";"{note}";;-1,5;' in out.read_bytes()
    assert all(prompt.startswith("<s>system\nBe brief.</s>") for prompt in echo.prompts)
    table = pyarrow.parquet.read_table(await batch("in.csv", None, "out.parquet", *flags))
    assert table.column_names[:6] == ["column", *given[0][1:5], "note_2"]
    assert table["Réf"].to_pylist() == [row[1] for row in given[1:]]


async def test_formulas_stay_text_and_negative_numbers_stay_numbers(batch):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "- a list", "-1-1", '=HYPERLINK("x")']
    others = ["-5", "-0.25", "-1.5e-07", "-1,234.50 €", "-5%", "+4930123", "-", "a=b"]
    csv.writer(text := io.StringIO()).writerows([["prompt", "=x"], *([each, "\t=1"] for each in formulas + others)])
    out = await batch("in.csv", text.getvalue(), "out.csv")
    header, *rows = cells(out)
    expected = [f"'{each}" for each in formulas] + others
    assert (header[1], [row[:3] for row in rows]) == ("'=x", [[each, "'\t=1", each] for each in expected])
    assert b"\n-0.25," in out.read_bytes()
    assert pyarrow.parquet.read_table(await batch("in.csv", None, "out.parquet"))["answer"].to_pylist()[:7] == formulas


async def test_a_malformed_row_keeps_its_place_and_its_text(batch):
    out = await batch("in.csv", 'Title\nid,prompt\n1,c, d\n\n2,"a"b\n3\n4,é\n'.encode() + b"5,\xff\n", "out.tsv")
    rows = cells(out, "\t")
    assert [row[:3] for row in rows[1:]] == [
        ["1", "c, d", ""],
        ["2", '"a"b', ""],
        ["3", "", ""],
        ["4", "é", "é"],
        ["5", "\ufffd", ""],
    ]
    assert rows[1][-1].startswith("line 3 has 3 cells")


@given(st.lists(st.lists(st.text('a0 ,;"\t\r\né.'), min_size=2, max_size=2), max_size=5), st.sampled_from(",;\t|"))
def test_any_cells_come_back(tmp_path_factory, rows, delimiter):
    path, rows = tmp_path_factory.getbasetemp() / "any.csv", [["prompt", "b", "c"], *([*row, "x"] for row in rows)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    table = read_table(DatasetSource(path))
    write_csv(written := io.BytesIO(), table.rows, table.delimiter, table.line_end)
    text = io.StringIO(written.getvalue().decode("utf-8-sig"), newline="")
    assert list(csv.reader(text, delimiter=delimiter)) == rows[1:]


async def test_parquet_keeps_its_types(batch, tmp_path, monkeypatch):
    monkeypatch.setattr("trunkline_loadtest.datasets.parquet.BATCH_ROWS", 2)
    monkeypatch.setattr(parquet_file, "ROW_GROUP_BYTES", 1)
    columns = {
        "id": pyarrow.array([2**64 - 1, None, 3], pyarrow.uint64()),
        "kind": pyarrow.array(["z", "y", "z"]).dictionary_encode(),
        "at": pyarrow.array([1, 2, None], pyarrow.timestamp("ns", "UTC")),
        "day": [datetime.date(2024, 2, day) for day in (3, 2, 1)],
        "price": [decimal.Decimal("-1.50"), None, decimal.Decimal("0.10")],
        "parts": [[{"a": b"\xff"}], [], None],
        "Error": pyarrow.array([0.5, 1, 2], pyarrow.float32()),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata={"by": "me"}), tmp_path / "in.parquet")
    original, flags = pyarrow.parquet.read_table(tmp_path / "in.parquet"), ("--prompt-template", "{day} {price} {kind}")
    table = pyarrow.parquet.read_table(await batch("in.parquet", None, "out.parquet", *flags))
    assert table.select(list(columns)).equals(original, check_metadata=True)
    assert table["answer"].to_pylist() == ["2024-02-03 -1.50 z", "2024-02-02  y", "2024-02-01 0.10 z"]
    assert table.column_names[-1] == "error_2"
    first = cells(await batch("in.parquet", None, "out.csv", *flags))[1]
    assert first[:6] == [str(2**64 - 1), "z", "1970-01-01 00:00:00.000000001Z", "2024-02-03", "-1.50", '[{"a": "ff"}]']


async def test_a_parquet_map_may_have_keys_that_json_cannot(batch, tmp_path):
    sales = pyarrow.array([[(datetime.date(2024, 2, 1), 3)]], pyarrow.map_(pyarrow.date32(), pyarrow.int8()))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "sales": sales}), tmp_path / "in.parquet")
    table = pyarrow.parquet.read_table(await batch("in.parquet", None, "out.parquet"))
    assert (table["answer"].to_pylist(), table["sales"].to_pylist()) == (["a"], sales.to_pylist())


async def test_json_records_become_typed_columns(batch):
    lines = '{"text": "b", "n": 1, "mixed": 1}\noops\n"a"\n{"text": "c", "n": 2.5, "mixed": "x", "late": [true]}\n'
    table = pyarrow.parquet.read_table(await batch("in.jsonl", lines, "out.parquet"))
    assert table.select(["n", "mixed", "late", "prompt", "answer"]).to_pydict() == {
        "n": [1.0, None, None, 2.5],
        "mixed": ["1", None, None, "x"],
        "late": [None, None, None, "[true]"],
        "prompt": [None, None, "a", None],
        "answer": ["b", None, "a", "c"],
    }


async def test_a_schemas_fields_become_columns(batch, tmp_path):
    answers = [
        {"stars": -2, "price": 3, "text": "=é", "tags": ["a"], "error": True},
        {"stars": 5, "price": None, "text": "b"},
        {"stars": 1, "price": 1, "text": "c" * 100},
    ]
    lines = "".join(json.dumps({"text": json.dumps(each, ensure_ascii=False)}) + "\n" for each in answers)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    out = await batch("in.jsonl", lines, "out.parquet", "--json-schema=schema.json", "--max-tokens=80")
    table = pyarrow.parquet.read_table(out).drop_columns("text")
    assert table.to_pydict() == {
        "stars": [-2, 5, None],
        "price": [3.0, None, None],
        "text_2": ["=é", "b", None],
        "tags": ['["a"]', None, None],
        "error_2": [True, None, None],
        "finish_reason": ["stop", "stop", None],
        "error": [None, None, "the answer is not complete JSON; it reached the token limit, so raise --max-tokens"],
    }
    assert list(map(str, table.schema.types[:5])) == ["int64", "double", "string", "string", "bool"]


async def test_truncation_cuts_the_longest_cell_and_keeps_the_instructions(batch, echo):
    flags = "--prompt-template", "Read {a}: {b}. Now answer.", "--system=S", "--max-tokens=6"
    content = f"a,b\nthis,{'x' * 9000}\nthat,y\n"
    assert cells(await batch("in.csv", content, "failed.csv", *flags))[1][-1].endswith("--truncate shortens long texts")
    rows = cells(await batch("in.csv", None, "out.csv", *flags, "--truncate"))
    assert [row[-2] for row in rows] == ["truncated", "true", "false"]
    prompt = max(echo.prompts, key=len)
    assert re.fullmatch(r"<s>system\nS</s><s>user\nRead this: x+\. Now answer\.</s><s>assistant\n", prompt)
    assert len(echo.encode(prompt)) == 256 - 6


async def test_the_id_column_names_the_lines_of_jsonl_and_is_text_in_csv(batch):
    out = await batch("in.csv", "id,SKU\n1,007\n", "out.jsonl", "--id-column=sku", "--prompt-template={SKU}")
    entry = json.loads(out.read_text())
    assert (entry["custom_id"], entry["response"]["body"]["choices"][0]["message"]["content"]) == ("007", "007")
    out = await batch("in.csv", "Text\nkey,text\n1.10,1.10\n", "out.csv", "--id-column=key")
    assert out.read_text(encoding="utf-8").endswith('\n"1.10",1.10,1.10,"stop",\n')


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt-template={text} {colour}"], "no column named 'colour'; its columns are 'text', 'b', 'B'"),
        (["--prompt-template={b}"], "two columns named 'b'"),
        (["--prompt-template=Hello"], "every row would get the same prompt"),
        (["--prompt-template={text}", "--column=text"], "--column cannot be used"),
        (["--id-column=key"], "no column named 'key'"),
        (["--system=S", "--raw"], "--system needs the chat template"),
        (["--query=q"], "is not a reranker"),
        (["--truncate"], "--truncate needs --max-tokens"),
        (["--json-schema={oops"], "--json-schema: .* is not JSON"),
        (['--json-schema={"type": "colour"}'], "--json-schema: .*colour"),
        (["--max-tokens=9999"], "every row failed"),
    ],
)
async def test_mistakes_are_named(batch, flags, message):
    with pytest.raises(BenchError, match=message):
        await batch("in.csv", "text,b,B\na,1,2\n", "out.csv", *flags)


async def test_a_table_is_never_overwritten_or_mixed_with_another_run(batch, echo, tmp_path):
    out = await batch("in.csv", "text\na\nb\n", "out.csv", "--max-tokens=4")
    out.write_text("edited")
    await batch("in.csv", None, "out.csv", "--max-tokens=4")
    for flag in ("--system=S", "--prompt-template={text}!", "--json-schema={}", "--id-column=text", "--truncate"):
        with pytest.raises(BenchError, match=rf"another {flag.partition('=')[0]};.* it and out\.csv\.journal"):
            await batch("in.csv", None, "out.csv", "--max-tokens=4", flag)
    with pytest.raises(BenchError, match="another input"):
        await batch("in.csv", "text\na\nc\n", "out.csv", "--max-tokens=4")
    assert json.loads((tmp_path / "out.csv.progress").read_text())["version"] == 2
    (tmp_path / "out.csv.journal").unlink()
    with pytest.raises(BenchError, match=r"no out\.csv\.journal beside it"):
        await batch("in.csv", None, "out.csv")
    assert (out.read_text(), len(echo.prompts)) == ("edited", 2)


async def test_a_stop_during_the_last_write_leaves_the_old_table_and_needs_no_server(batch, echo, tmp_path):
    out = await batch("in.csv", "text\nb\na\n", "out.csv")
    whole, journal = out.read_bytes(), tmp_path / "out.csv.journal"
    journal.write_bytes(journal.read_bytes()[:-5])
    out.write_text("old")

    def fill_the_disk(file, *_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(output, "write_csv", fill_the_disk)
        with pytest.raises(BenchError, match="No space left on device; run again"):
            await batch("in.csv", None, "out.csv")
    assert (out.read_text(), len(echo.prompts)) == ("old", 3)
    await batch("in.csv", None, "out.csv", "--tls")  # With that flag, the server cannot be reached.
    assert (out.read_bytes(), (tmp_path / "out.csv.partial").exists()) == (whole, False)
