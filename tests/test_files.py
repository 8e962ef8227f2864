import json
import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxlik import InputError, read_table
from jaxlik.data.export import check_writable, write_atomically, write_table

CLEAN = "net wage,région,age\n1234.5,Genève,31\n-2.25,None,45\n,Zürich,28\n"
EXPECTED = {"net wage": [1234.5, -2.25, None], "région": ["Genève", "None", "Zürich"], "age": [31, 45, 28]}
ROWS = [list(EXPECTED), *map(list, zip(*EXPECTED.values()))]


def values(frame):
    return {name: [None if pd.isna(cell) else cell for cell in frame[name].tolist()] for name in frame}


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return values(read_table(tmp_path / name, **options))

    return read


@pytest.fixture
def workbook(tmp_path):
    def workbook(merge=None, **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
            if merge:
                sheet.merge_cells(merge)
        book.save(tmp_path / "data.XLSX")
        return tmp_path / "data.XLSX"

    return workbook


def column(*cells, separator=";"):
    return f"x{separator}id\n" + "".join(f"{cell}{separator}r{row}\n" for row, cell in enumerate(cells))


FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands spaces": CLEAN.replace("1234.5", "1\u202f234.5").replace("-", "−"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "decomposed accents": CLEAN.replace("é", "e\u0301").replace("è", "e\u0300"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "titles": 'Survey, 2024\n"two\nlines"\n\n' + CLEAN,
    "padded titles": "Survey,,\nRows,3,\n,,\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("31\n", "31\n\n,,\n  \n") + ",,\n\n",
    "empty columns": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "rows end in a separator": re.sub(r"(\d)\n", r"\1,\n", CLEAN),
    "header ends in a separator": CLEAN.replace("age\n", "age,\n"),
    "padded cells": CLEAN.replace(",", " , ").replace("None", '"None"'),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_give_the_clean_table(read, form):
    assert read(FORMS[form], "DATA.CSV") == EXPECTED


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "n/a", "#N/A", ".", "NA", "null", "2"], [1, None, None, None, None, None, 2]),
        (["1,5", "2", "1,234"], [1.5, 2, 1.234]),
        (["1,234", "1,234,567", "12,34,567"], [1234, 1234567, 1234567]),
        (["1.234", "0.125"], [1.234, 0.125]),
        (["1'234.5", "1e3", "-inf"], [1234.5, 1000, -np.inf]),
        (["9007199254740993", "1"], [9007199254740993, 1]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["None", "Na", "-", "NA", "n/a"], ["None", "Na", "-", None, None]),
        (["EU", "NA", "APAC", ""], ["EU", "NA", "APAC", None]),
        (["YES", "NA", "NO"], ["YES", None, "NO"]),
        (["31.01.2024", "01.02.2024"], ["31.01.2024", "01.02.2024"]),
        (["0x1F", "0x20"], ["0x1F", "0x20"]),
        (["18-24", "25-34", "65+"], ["18-24", "25-34", "65+"]),
        (["NA", ""], [None, None]),
    ],
)
def test_cells_are_read_as_meant(read, cells, expected):
    assert read(column(*cells))["x"] == expected


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        (column("1", "-", "3"), "'-' in column 'x', row 3.*`missing`", {"missing": "-"}, [1, None, 3]),
        (column("1", "2", "3+"), r"'3\+'.*`factors`", {"factors": ["x"]}, ["1", "2", "3+"]),
        (column("1", "2", "?", "?", "?"), "3 such cells", {"missing": ["?"]}, [1, 2, None, None, None]),
        (column("5%", "$1,200"), "'5%'", {"factors": "x"}, ["5%", "$1,200"]),
        (column("1,234", "987"), "'1,234'.*ambiguous.*`decimal`", {"decimal": "."}, [1234, 987]),
        (column("1.234", "987"), "'1.234'.*ambiguous", {"decimal": ","}, [1234, 987]),
        ('x,answers\n1.234,"1,2"\n', "ambiguous", {"decimal": ".", "factors": "answers"}, [1.234]),
        (column("1" * 20, "2"), "too many digits", {"factors": ["x"]}, ["1" * 20, "2"]),
        (column("é").encode("cp1252"), "line 2.*`encoding`", {"encoding": "latin-1"}, ["é"]),
        (column("1").encode("utf-16le"), "`encoding`", {"encoding": "utf-16le"}, [1]),
        ("x,2019\na,1\nb,2\n", "row 1 holds the number 2019", {"header_row": 1}, ["a", "b"]),
        ("x,y\n1,2\n3,4\nSource: us\n", "row 4 has 1 cell.*`last_row` to 3", {"last_row": 3}, [1, 3]),
        ("g,x\na,2\nb,4\n\nTotal,6\n", "row 5 looks like a summary", {"last_row": 4}, [2, 4]),
        ("x\n1\n2\n3\n4\n5\n15\n", "their sums", {"last_row": 7}, [1, 2, 3, 4, 5, 15]),
        ("x,y,y\n1,2,3\n", "2 columns are named 'y'", {"columns": ["x"]}, [1]),
        ("x,y\n1,2\n2,oops\n", "'oops'", {"columns": lambda names: names[:1]}, [1, 2]),
    ],
)
def test_a_doubt_is_refused_and_an_option_settles_it(read, content, message, options, expected):
    with pytest.raises(InputError, match=message):
        read(content)
    assert read(content, **options)["x"] == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "empty"),
        ("\n\n", {}, "no table"),
        ("x,y\n", {}, "no rows"),
        ("x,y\n,\n", {}, "no rows"),
        ("1,2\n3,4\n", {}, "holds the number"),
        ("Title\n\nx,y\n1,2\n\n3,4,5\n6,7\n", {}, "row 6 has 3 cell"),
        ('x,y\n1,a\n2,"b\n3,c\n4,d\n', {}, "row 3 opens a quote"),
        ('x,y\n1,"a\n2,b\n3,"c\n4,d\n', {}, "row 2 opens a quote"),
        (column("1.5", "2.5", "3,5"), {}, "'3,5'.*row 4.*one way"),
        (column("1.5"), {"decimal": ","}, "'1.5'"),
        (CLEAN, {"columns": ["region"]}, "Did you mean 'région'"),
        (CLEAN, {"factors": ["agee"]}, "Did you mean 'age'"),
        (CLEAN, {"header_row": 0}, "counted from 1"),
        (CLEAN, {"header_row": 9}, "below the last row"),
        (CLEAN, {"separator": "ab"}, "one character"),
        (CLEAN, {"encoding": "klingon"}, "unknown"),
        (CLEAN, {"name": "data.dta"}, "must end in"),
        (CLEAN, {"name": "data.xlsx"}, "xlsx workbook"),
        (CLEAN, {"name": "data.parquet"}, "Parquet"),
    ],
)
def test_bad_input_is_named(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_mistyped_file_gets_a_suggestion(tmp_path):
    (tmp_path / "wages.csv").touch()
    with pytest.raises(InputError, match="Did you mean 'wages.csv'"):
        read_table(tmp_path / "wage.csv")


def test_unused_columns_settle_the_decimal_mark(read):
    assert read("x;y\n1.234;0,5\n987;2\n", columns=["x"]) == {"x": [1234, 987]}
    assert read('x,y\n"1,234",0.5\n987,2\n', columns=["x"]) == {"x": [1234, 987]}


def test_one_column_keeps_its_gaps_and_decimal_commas(read):
    assert read("x\n1,5\n\n2,25\n\n") == {"x": [1.5, None, 2.25]}


def test_unnamed_row_labels_and_quoted_cells_are_kept(read):
    assert read(',x\n0,"a,\n""b"""\n1,c\n') == {"column_1": [0, 1], "x": ['a,\n"b"', "c"]}


def test_a_level_that_recurs_is_not_a_total(read):
    assert read(column("Average", "Good", "Poor", "Average"))["x"][-1] == "Average"


def test_missing_codes_match_any_spelling_and_factors_keep_theirs(read):
    table = read("x,zip,area\n-999.0,007,NA\n2.5,NA,Asia\n", missing=[-999], factors=["zip", "area"])
    assert table == {"x": [None, 2.5], "zip": ["007", None], "area": ["NA", "Asia"]}


def test_a_stray_far_down_a_long_file_is_found(read):
    with pytest.raises(InputError, match="'oops' in column 'x', row 400002"):
        read("x,y\n" + "1.25,some text\n" * 400_000 + "oops,a\n")


def test_worksheet_with_titles_and_notes(workbook):
    file = workbook(notes=[["About"], ["A survey"]], data=[["Title"], [], *([None, *row] for row in ROWS)])
    assert values(read_table(file)) == EXPECTED


def test_two_tables_need_a_sheet(workbook):
    file = workbook(old=ROWS[:3], new=ROWS)
    with pytest.raises(InputError, match="`sheet` to one of 'old', 'new'"):
        read_table(file)
    assert values(read_table(file, sheet="new")) == values(read_table(file, sheet=2)) == EXPECTED


def test_decimal_mark_leaves_stored_numbers_alone(workbook):
    file = workbook(data=[["x", "y"], [1.234, 1.234], ["2,5", 5.678], ["#N/A", 1]])
    for decimal in (None, ","):
        assert values(read_table(file, decimal=decimal)) == {"x": [1.234, 2.5, None], "y": [1.234, 5.678, 1]}


def test_worksheet_error_is_refused(workbook):
    with pytest.raises(InputError, match="'#DIV/0!' in column 'x', row 3"):
        read_table(workbook(data=[["x"], [1], ["#DIV/0!"], [2]]))


def test_merged_label_covers_its_rows(workbook):
    file = workbook(merge="A2:A3", data=[["g", "x"], ["a", 1], [None, 2], ["b", 3]])
    assert values(read_table(file))["g"] == ["a", "a", "b"]


def test_parquet_keeps_its_types_and_takes_options(tmp_path):
    stored = {"x": [Decimal("0.1"), Decimal("-9")], "zip": ["007", "?"], "site": [1, 2], "g": pd.Categorical([*"ba"])}
    pd.DataFrame(stored).to_parquet(tmp_path / "a.parquet")
    frame = read_table(tmp_path / "a.parquet", missing=["?", -9], factors=["site"])
    assert values(frame) == {"x": [0.1, None], "zip": ["007", None], "site": ["1", "2"], "g": ["b", "a"]}


@pytest.mark.parametrize("name", ["a.csv", "a.PARQUET"])
def test_floats_survive_a_round_trip(tmp_path, name):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=2000) * 10.0 ** rng.integers(-300, 300, 2000), "k": np.arange(2000)})
    write_table(frame, tmp_path / name)
    pd.testing.assert_frame_equal(read_table(tmp_path / name), frame, check_exact=True)


def test_csv_text_cannot_become_a_formula(tmp_path):
    text = ["=1+1", "+a", "-b", "@c", "\td", "e=f"]
    frame = pd.DataFrame({"=h": text, "g": pd.Categorical(text), "mixed": [*text[:5], 1], "x": -1.5})
    write_table(frame, tmp_path / "a.csv")
    safe = ["'=1+1", "'+a", "'-b", "'@c", "'\td", "e=f"]
    expected = {"'=h": safe, "g": safe, "mixed": [*safe[:5], "1"], "x": [-1.5] * 6}
    assert values(pd.read_csv(tmp_path / "a.csv")) == expected


def test_json_is_valid_and_keeps_row_labels(tmp_path):
    frame = pd.DataFrame(
        {"x": [0.1 + 0.2, np.nan, np.inf], "key": [("a", 1)] * 3}, index=pd.Index([*"abc"], name="row")
    )
    write_table(frame, tmp_path / "a.json")
    rows = json.loads((tmp_path / "a.json").read_text(encoding="utf-8"), parse_constant=pytest.fail)
    assert [row["x"] for row in rows] == [0.1 + 0.2, None, None]
    assert (rows[0]["row"], rows[0]["key"]) == ("a", "('a', 1)")


def test_written_file_has_ordinary_permissions(tmp_path):
    (tmp_path / "plain").touch()
    write_atomically(tmp_path / "report.html", "é")
    assert (tmp_path / "report.html").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "a.html", "old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(InputError, match="No space"):
        write_atomically(tmp_path / "a.html", "new")
    assert [file.read_text(encoding="utf-8") for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("name", "message"), [("a.xls", "must end in"), ("nowhere/a.csv", "no folder")])
def test_unwritable_path_is_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        check_writable(tmp_path / name)


def test_import_loads_no_table_library():
    code = "import sys, jaxlik, jaxlik.data.export; assert not {'pandas', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_manual_page_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "files.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})


def test_other_columns_come_along_and_cannot_stop_the_read(tmp_path):
    (tmp_path / "t.csv").write_text(
        "id;x;price;size;twice;twice\n007;1,5;3 €;2,5;a;b\n008;2,5;4;3;a;b\n", encoding="utf-8"
    )
    table = read_table(tmp_path / "t.csv", columns=["x"], others=True)
    assert table.to_dict("list") == {"id": ["007", "008"], "x": [1.5, 2.5], "price": ["3 €", "4"], "size": [2.5, 3.0]}
