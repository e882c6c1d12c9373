"""Tables as people save them: matrices, long tables, and stacks of files."""

import bz2
import gzip
import json
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import warpfit as wf

MATRIX = "gene,007,NA,1.50\nSEPT2,1.5,,-3e2\nNone,4,1205.25,6\n"
VALUES = [[1.5, np.nan, -300], [4, 1205.25, 6]]
EUROPEAN = "gene;007;NA;1.50\nSEPT2;1,5;;-3e2\nNone;4;1205,25;6\n"
LONG = "note,gene,time,expr\nx,NA,0.50,1.5\ny,NA,10,NA\nz,007,10,3\n"
COLUMNS = {"modes": ["gene", "time"], "value": "expr"}
WIDE = "id,a,b,c,d\nw,1.5,2,3,4\nx,2.5,1,7,2\ny,0.5,9,1,1\nz,3.5,2,2,5\n"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_text(text, name="t.csv", **options):
    content = text if isinstance(text, bytes) else text.encode()
    pack = {".gz": gzip.compress, ".bz2": bz2.compress}.get(Path(name).suffix, bytes)
    Path(name).write_bytes(pack(content))
    return wf.read(name, **options)


def labels(found):
    return [found[dim].values.tolist() for dim in found.dims]


FORMS = {
    "clean": (MATRIX,),
    "Windows": ("\ufeff" + MATRIX.replace("\n", "\r\n"), "T.CSV.gz"),
    "old Mac": (MATRIX.replace("\n", "\r"), "t.csv.bz2"),
    "empty rows": ("\n,,,\n" + MATRIX.replace("\n", "\n \n,,,\n"),),
    "empty columns": (MATRIX.replace("\n", ",,\n"),),
    "a margin": ("," + MATRIX.replace("\n", "\n,")[:-1],),
    "quotes": (MATRIX.replace(",,", ", #N/A ,").replace("SEPT2", '"SEPT2"')[:-1],),
    "spaces": (MATRIX.replace(",", " , "),),
    "R": (MATRIX.removeprefix("gene,").replace(",", "\t"), "t.tsv"),
    "R with spaces": ('"007" "NA" "1.50"\n"SEPT2" 1.5 NA -300\n"None" 4 1205.25 6\n', "t.txt"),
    "aligned": (
        "gene  007  NA 1.50\n SEPT2 1.5 nan -3e2 \nNone\t4 1205.25   6\n".expandtabs(),
        "t.dat",
    ),
    "tabs": (MATRIX.replace(",", "\t"),),
    "tabs in .txt": (MATRIX.replace(",", "\t"), "t.txt"),
    "semicolons": (MATRIX.replace(",", ";"), "t.dat"),
    "decimal commas": (EUROPEAN,),
    "quoted decimal commas": (MATRIX.replace("1.5,", '"1,5",').replace("1205.25", '"1205,25"'),),
    "thousands": (MATRIX.replace("1205.25", '"1,205.25"').replace("-", "−"),),
    "European thousands": (EUROPEAN.replace("1205", "1.205"),),
    "sep line": ("\ufeffsep=:\n" + MATRIX.replace(",", ":"),),
    "title": ("Results\n" + MATRIX,),
    "padded title": ("Results, March;;;\n;;;\n" + EUROPEAN,),
    "comments": ("# from a, b\n# 2024\n" + MATRIX,),
    "R with commas": ('"007","NA","1.50"\n"SEPT2",1.5,NA,-300\n"None",4,1205.25,6\n',),
    "commas and tabs": (MATRIX.replace(",", ",\t"),),
    "an index": (",gene,007,NA,1.50\n7,SEPT2,1.5,,-3e2\n3,None,4,1205.25,6\n",),
    "GEO": (
        "!Series_title\tx\n\n!Sample_title\ta\tb\tc\n!series_matrix_table_begin\n"
        + MATRIX.replace(",", "\t")
        + "!series_matrix_table_end\n",
        "t.txt",
    ),
    "no units": (MATRIX.replace("\n", "\n,-,-,-\n", 1),),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_matrix_gives_the_clean_result(form):
    found = read_text(*FORMS[form])
    np.testing.assert_equal(found.values, VALUES)
    assert labels(found) == [["SEPT2", "None"], ["007", "NA", "1.50"]]


def test_options_settle_what_a_file_leaves_open():
    np.testing.assert_equal(read_text(EUROPEAN, sep=";", decimal=",").values, VALUES)
    assert [read_text('g,a\nx,"1,234"\n', decimal=mark).item() for mark in ",."] == [1.234, 1234]
    assert read_text("g;a\nx;1,234\n").item() == 1.234
    assert read_text("g;dose, mg\nx;1,5\n", sep=";").item() == 1.5
    for encoding in ("utf-16", "cp1252"):
        found = read_text(MATRIX.replace("None", "µ").encode(encoding), encoding=encoding)
        assert labels(found)[0] == ["SEPT2", "µ"]


def test_semicolons_within_labels_separate_nothing():
    found = read_text("taxon,a\nBacteria;Bacillota;Bacilli,1\nBacteria;Bacillota;Clostridia,2\n")
    assert found.values.tolist() == [[1], [2]]


@pytest.mark.parametrize("last", ["1e-320", "n/a", " 7 ", "1_0"])
def test_numbers_are_rounded_correctly_in_a_file_of_any_length(last):
    rng = np.random.default_rng(0)
    x = rng.random(2000) * 10.0 ** rng.integers(-30, 30, 2000)
    text = "g,a\n" + "".join(f"g{i},{value!r}\n" for i, value in enumerate(x.tolist()))
    found = read_text(f"{text}last,{last}\n").values[:, 0]
    np.testing.assert_equal(found, [*x, np.nan if last == "n/a" else float(last)])


@pytest.mark.parametrize(
    "text",
    [
        LONG,
        LONG.replace("gene,time,expr", "GENE, Time ,EXPR"),
        "Results, 2024\n\nabout,,values,\n" + LONG,
        LONG.replace("y,NA", "y, NA ").replace("z,", '"z,\nz",'),
    ],
)
def test_absent_rows_of_a_long_table_are_missing_cells(text):
    found = read_text(text, **COLUMNS)
    np.testing.assert_equal(found.values, [[1.5, np.nan], [np.nan, 3]])
    assert (found.dims, labels(found)) == (("gene", "time"), [["NA", "007"], ["0.50", "10"]])


def test_accents_are_one_label_however_they_are_encoded():
    assert read_text("g,t,v\n\u00e9,a,1\ne\u0301,b,2\n", modes=[*"gt"], value="v").shape == (1, 2)


MANY = "g,a,b\n" + "".join(f"g{i},1,{i}\n" for i in range(30_000))


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "it is empty"),
        ("\n,,\n", {}, "it is empty"),
        ("gene,a\n", {}, "no rows"),
        ("g;dose, mg\nx;1,5\n", {}, "';' or ',' could separate.*--sep"),
        ('g,a\nx,"1,234"\n', {}, "line 2 has '1,234'.*decimal mark or a mark between thousands"),
        (MATRIX.replace("1.5,", '"1,5",'), {}, "line 2 has '1,5' in column '007'.*the same"),
        (MATRIX.replace("1.5,", "1,5,"), {}, "line 2 has 5 fields.*decimal comma"),
        (MATRIX, {"decimal": ","}, "'1.5'.*decimal mark is not ','"),
        (MATRIX[:-3], {}, "line 3 has 3 fields.*cut short"),
        (MATRIX + "A", {}, "line 4 has 1 fields"),
        (MATRIX + '"A,1', {}, "quotes"),
        (MATRIX.replace("SEPT2", '"A').replace("None", '"B') + "C,1,2,3\n", {}, "quotes"),
        (MATRIX.replace("1205", "12\0\0"), {}, "line 3 has a NUL"),
        (MANY + "x,1\ny,1,2\n", {}, "line 30002 has 2 fields"),
        (MANY + "x,1,2,3\n", {}, "line 30002 has 4 fields"),
        (MANY + "\nx,1,<2\n", {}, "line 30003 has '<2' in column 'b'"),
        (MANY.encode() + b"\xb5,1,2\n", {}, "not UTF-8"),
        (MATRIX.encode("utf-16"), {}, "not UTF-8.*utf-16"),
        (MATRIX.replace("\n", "\n,mg,mg,s\n", 1), {}, "line 2 has 'mg'.*units"),
        ("Plate 1, OD600\nwell,0,30\nA1,1,2\n", {}, "is a title"),
        ("gene,a\nx,1,5\ny,3,25\n", {}, "decimal commas"),
        ("gene,,b\nx,1,5\ny,3,25\n", {}, "no name for column 2"),
        ("0,250,260\n300,0.5,0.2\n", {}, "seems to have no labels"),
        ("g\ta\tb\nx\t1.234\t1,5\n", {}, "'1.234'.*between thousands"),
        ("g,a,,c,d\nx,1,3,7,12\ny,4,2,1,1\n", {}, "line 1 has no name for column 3"),
        ("g,a,,c,d\nx,NA,NA,NA,NA\ny,4,2,1,1\nz,1,2,1,1\n", {}, "line 1 has no name for column 3"),
        ("a,b,c,d\nx,1,3,7,12\ny,4,2,1,1\n", {}, "line 1 has 4 fields, but the rows have 5"),
        (",250,,270\n1,1,2,3\n2,4,1,2\n", {}, "no name for column 3"),
        ("a,,b,\nnm,counts,nm,counts\n250,1,250,2\n260,3,260,4\n", {}, "pair of columns.*2 scans"),
        (MATRIX, {"key": "x"}, "leave out the key"),
        (LONG.replace("007", "CD4"), {}, "long table.*--modes"),
        (LONG, {"modes": ["gene", "time"]}, "needs two or more modes and a value"),
        (LONG, COLUMNS | {"value": "level"}, "no column 'level'"),
        (LONG, COLUMNS | {"value": "time"}, "different columns"),
        (LONG.replace("note", "gene"), COLUMNS, "2 columns named 'gene'"),
        (LONG + "\nw,NA,10,7\n", COLUMNS, "lines 3 and 6 both have gene 'NA', time '10'"),
        (LONG + "w,,10,7\n", COLUMNS, "line 5 has no label in column 'gene'"),
        (LONG + "w,A,10,<0.1\n", COLUMNS, "line 5 has '<0.1'"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_an_unclear_table_is_refused_with_the_cause(text, options, cause):
    with pytest.raises(ValueError, match=f"cannot read t.csv: .*{cause}"):
        read_text(text, **options)


@pytest.mark.parametrize(
    ("text", "words", "shape"),
    [
        ("a,b\n1.5,2\n3.5,4\n", "'a' holds numbers, but is taken as the rows' labels", (2, 1)),
        ("x,1.5,2.5,0.1\ny,3,4,5\n", "taken as the columns' labels", (1, 3)),
        ("Actin,17,4,230\nCD4,3,4,5\nCD8,9,1,1\n", "taken as the columns' labels", (2, 3)),
        ("g1,1,4,230\ng2,3,4,5\ng3,9,1,1\n", "taken as the columns' labels", (2, 3)),
        (WIDE + "Total,8,14,13,12\n", "row 'Total' seems to sum up", (5, 4)),
        (WIDE + "Summe,8,14,13,12\n", "row 'Summe' seems to sum up", (5, 4)),
        ("id,a,b,Mean\nx,1,2,1.5\ny,4,8,6\n", "column 'Mean' seems to sum up", (2, 3)),
        (WIDE + "\nOperator,AB\nSlit 5 nm\n,,,,,,\n", "notes from line 7 on", (4, 4)),
        (WIDE + ",,,,\nTemperature,25.1,,,\n", "notes from line 7 on", (4, 4)),
        (WIDE.replace("\n", ",\n").replace("1,1,", "1,1,check"), "column 6 has no name", (4, 4)),
        (",a,a,b,b\n,1,2,1,2\ng,3,1,4,1\n", "a row has no label", (2, 4)),
        (
            "Scan,of,sample,A\nem,250,260,270\nx,1,2,4\ny,4,1,2\n",
            "row 'em' is taken as data",
            (3, 3),
        ),
        ("g;a\nx;4.500\ny;12.250\n", "point in 4.500 is taken as a decimal mark", (2, 1)),
        ("nan,0.3,0.1\n0.5,0.2,0.7\n0.1,0.9,0.4\n0.7,0.1,0.2\n", "numbers alone", (4, 3)),
        (",0.3,0.1,0.2\n0.5,1,7,2\n0.1,9,4,4\n0.7,1,2,5\n", "taken as labels", (3, 3)),
        (WIDE.replace("\n", ",ok\n"), r"columns of text \['ok'\] are left out", (4, 4)),
    ],
)
def test_a_doubtful_matrix_gives_a_warning_at_the_callers_line(text, words, shape):
    with pytest.warns(UserWarning, match=words) as seen:
        assert read_text(text).shape == shape
    assert [warning.filename for warning in seen] == [__file__]


@pytest.mark.parametrize(
    "twins",
    [
        ("Liver", "LIVER"),
        ("Liver", "Liver."),
        ("1", "1.0"),
        ("s1", "s01"),
        ("2024-01-05", "2024-01-05 00:00:00"),
        ("2024-01-05", "05/01/2024"),
        ("2024-01-05", "1/5/2024"),
        ("5 Jan 2024", "2024/01/05"),
    ],
)
def test_two_spellings_of_a_label_are_named(twins):
    text = "g,t,v\na,{},1\nb,{},2\n".format(*twins)
    with pytest.warns(UserWarning, match="column 't' has '{}' and '{}'".format(*twins)):
        read_text(text, modes=[*"gt"], value="v")


def test_labels_that_only_look_alike_give_no_warning():
    texts = ["01/02/2024", "02/01/2024", "2024-03-04", "2024-04-03", "0.5 mg", "0.05 mg", "-1", "1"]
    texts += ["1" * 20, "1" * 19 + "2"]
    found = read_text("g,t,v\n" + "".join(f"a,{t},1\n" for t in texts), modes=[*"gt"], value="v")
    assert labels(found)[1] == texts


@pytest.mark.parametrize("shape", [(9, 8), (20, 2), (20, 3), (3, 40)])
def test_numbers_alone_are_a_matrix_without_labels(shape):
    x = np.random.default_rng(0).standard_normal(shape)
    for name, separator, title in [("t.txt", " ", "of a"), ("t.csv", ",", "a run")]:
        np.savetxt(name, x, delimiter=separator, header=title)
        np.testing.assert_equal(wf.read(name), x)
    x[0, 1:-1] = x[1, 0] = np.nan
    for values in (x, x > 0):
        pd.DataFrame(values).to_csv("t.csv", header=False, index=False)
        np.testing.assert_equal(wf.read("t.csv"), values)


@pytest.mark.parametrize(
    "text",
    [
        "id|sym,a\nA|1,1\nB|2,3\n",
        "gene,101,57,230\nA,1,5,2\nB,3,1,4\n",
        "c,2020,2021\nA,5,6\nB,1,2\n",
        ",0,1\n0,5,6\n1,1,2\n",
    ],
)
def test_an_ordinary_matrix_gives_no_warning(text):
    assert labels(read_text(text))[1] == text.split("\n")[0].split(",")[1:]


def test_the_labels_may_stand_in_another_column():
    expected = read_text(WIDE)
    pd.read_csv("t.csv")[[*"abcd", "id"]].to_csv("t.csv", index=False)
    assert wf.read("t.csv").equals(expected)


def test_a_long_table_whose_modes_are_identifiers_is_refused():
    text = "a,b,c,d,v\n" + "".join(f"{i},{i},{i},{i},1\n" for i in range(3000))
    with pytest.raises(MemoryError, match="column of labels"):
        read_text(text, modes=[*"abcd"], value="v")


FRAME = pd.DataFrame(
    {
        "gene": ["007", "007", "NA", "NA"],
        "day": [date(2024, 1, 5), date(2024, 2, 13)] * 2,
        "dose": [1, 1, 2, 2],
        "expr": [0.1 + 0.2, np.nan, 3, 1e-30],
    }
)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_excel_and_parquet_give_what_csv_does(name):
    pytest.importorskip("openpyxl" if name == "t.xlsx" else "pyarrow")
    write = pd.DataFrame.to_excel if name == "t.xlsx" else pd.DataFrame.to_parquet
    matrix = read_text(WIDE)
    for table, options in [
        (FRAME, {"modes": ["gene", "day", "dose"], "value": "expr"}),
        (matrix.to_pandas(), {}),
    ]:
        table.to_csv("t.csv"), write(table, name)
        found, expected = wf.read(name, **options), wf.read("t.csv", **options)
        np.testing.assert_allclose(found, expected, 1e-15)
        assert (found.dims, labels(found)) == (expected.dims, labels(expected))


def test_a_sheet_is_chosen_and_its_title_passed_over():
    pytest.importorskip("openpyxl")
    expected = read_text(WIDE)
    with pd.ExcelWriter("t.xlsx") as book:
        expected.to_pandas().to_excel(book, sheet_name="data", startrow=2, startcol=1)
        book.sheets["data"]["A1"] = "Results"
        FRAME.to_excel(book, sheet_name="other")
    with pytest.raises(ValueError, match=r"several sheets.*\['data', 'other'\]"):
        wf.read("t.xlsx")
    assert wf.read("t.xlsx", key="data").equals(expected)


def test_a_workbooks_numbers_have_no_decimal_mark():
    pytest.importorskip("openpyxl")
    pd.DataFrame({"a": [1.234, "2,5"], "b": [2.718, 3]}, [*"xy"]).to_excel("t.xlsx")
    assert wf.read("t.xlsx").values.tolist() == [[1.234, 2.718], [2.5, 3]]


def test_an_absent_library_is_named_with_its_extra(warpfit, monkeypatch):
    Path("t.parquet").write_bytes(b"PAR1")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    status, _, err = warpfit("cp", "t.parquet", "-r", 1, "--json")
    assert (status, err.count("\n"), "[parquet]" in err) == (1, 1, True)


def test_files_are_stacked_in_the_order_of_the_first_ones_labels(warpfit):
    first = read_text(WIDE, "a.csv")
    (2 * first).to_pandas().iloc[::-1, [2, 0, 1, 3]].to_csv("b.csv.gz", sep=";", decimal=",")
    found = wf.read(["a.csv", Path("b.csv.gz")])
    assert (found.dims, labels(found)) == (("file", "id", "column"), [["a", "b"], *labels(first)])
    np.testing.assert_equal(found.values, [first.values, 2 * first.values])
    facts = json.loads(warpfit("cp", "a.csv", "b.csv.gz", "-r", 1, "--json", "-o", "m")[1])
    assert (facts["shape"], wf.load("m").labels[0].tolist()) == ([2, 4, 4], ["a", "b"])

    read_text(WIDE.replace("z,", "q,"), "c.csv"), np.save("d.npy", np.ones((4, 5)))
    for name, words in [("c.csv", "unknown labels 'q'"), ("d.npy", "shape"), ("a.csv", "twice")]:
        with pytest.raises(ValueError, match=f"{name}.* {words}"):
            wf.read(["a.csv", name])


def test_sparse_files_are_stacked_sparse():
    for name, scale in [("a.npz", 1), ("b.npz", 2)]:
        sp.save_npz(name, sp.csr_array(scale * np.eye(2, 3)))
    np.testing.assert_equal(wf.read(["a.npz", "b.npz"]).toarray(), [np.eye(2, 3), 2 * np.eye(2, 3)])


@pytest.mark.parametrize(
    ("data", "mask", "options"),
    [
        (WIDE.replace(",", ";").replace(".", ","), "s;d;c;b;a\nz;1;1;1;0\n", []),
        (WIDE.replace(",", ";"), "s,d,c,b,a\nz,True,True,True,False\n", ["--sep", ";"]),
        (WIDE.replace(",", ":"), "s:d:c:b:a\nz:1:1:1:0\n", ["--sep", ":"]),
    ],
)
def test_a_mask_is_read_as_its_data_is(data, mask, options, warpfit):
    ones = "".join(mask[1].join([row, *"1111"]) + "\n" for row in "xwy")
    Path("t.csv").write_text(data), Path("mask.csv").write_text(mask + ones)
    assert warpfit("cp", "t.csv", "-r", 1, "--mask", "mask.csv", "-o", "m", *options)[0] == 0
    x = read_text(WIDE).values
    x[3, 0] = np.nan
    assert wf.load("m").rel_error == pytest.approx(wf.cp(x, 1).rel_error)


def test_a_long_tables_mask_may_be_long(warpfit):
    x = read_text(WIDE).rename("v")
    x.to_dataframe().to_csv("t.csv")
    (x != 9).rename("seen").to_dataframe().iloc[:0:-1].to_csv("mask.csv")
    command = "cp t.csv --modes id,column --value v -r 1 --mask mask.csv -o m"
    assert warpfit(*command.split())[0] == 0
    x[0, 0] = x[2, 1] = np.nan
    assert wf.load("m").rel_error == pytest.approx(wf.cp(x, 1).rel_error)
