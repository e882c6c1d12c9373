"""From a table to a report, and `train` and `predict`."""

import csv
import json
import os
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import warpfit as wf
from tests.helpers import blobs, distance, low_rank
from warpfit.data.storage import container

pytestmark = pytest.mark.filterwarnings("default::UserWarning")

GENES = ["<script>alert(1)</script>", "=1+1", "$x^$", "007", "NA", 'a,"b"', "-5", "遺伝子"]
X = xr.DataArray(
    low_rank((8, 9, 5), 2, noise=0.05, draw="standard_normal"),
    {"gene": GENES, "<i>/donor": [*"abcdefghi"], "time": ["0", "2", "4", "8", "24"]},
    name="expr",
)
LONG = ["long.csv", "--modes", "gene,<i>/donor,time", "--value", "expr"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return [*csv.reader(file)]


@pytest.fixture
def _long_table(warpfit):
    X.to_dataframe().reset_index().to_csv("long.csv", index=False)


@pytest.mark.usefixtures("_long_table")
def test_from_a_long_table_to_every_output(warpfit):
    outputs = ["-o", "m", "--report", "r.html", "--export", "out", "--json"]
    status, out, _ = warpfit("cp", *LONG, "-r", "1:3", "--scale", "gene", "--seed", 0, *outputs)
    facts, model = json.loads(out), wf.load("m")
    expected = wf.select_rank(X, [1, 2, 3], scale="gene", random_state=0)
    assert (status, facts["rank"], facts["reason"]) == (0, 2, expected.reason)
    assert [row["held_out_error"] for row in facts["ranks"]] == [*expected.table.held_out_error]
    assert (facts["rel_error"], model.labels[0].tolist()) == (model.rel_error, GENES)
    assert all(map(os.path.exists, facts["files"]))

    tables = ["components", "factor-0-gene", "factor-1-i-donor", "factor-2-time", "ranks"]
    assert sorted(os.listdir("out")) == [f"{name}.csv" for name in tables]
    header, *rows = rows_of("out/factor-0-gene.csv")
    assert header == ["gene", "component_0", "component_1"]
    assert [row[0] for row in rows] == [gene.replace("=", "'=") for gene in GENES]
    assert (np.array([row[1:] for row in rows], float) == model.factors[0]).all()

    page = Page("r.html")
    assert not {"script", "i"} & {*page.tags}
    assert {*GENES, "<i>/donor", expected.reason} <= {*page.texts}
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"] * 5


def test_a_report_says_what_was_found_and_how_to_repeat_it(warpfit):
    cells = low_rank((24, 5, 2), 2, noise=0.02, draw="standard_normal") @ np.exp(
        -(((np.arange(300, 400, 5) - np.array([[330], [370]])) / 15) ** 2)
    )
    cells[5] += np.random.default_rng(0).normal(0, 0.3, cells[5].shape)
    cells[0, 0, :12] = np.nan
    axes = {"who": [f"P{i}" for i in range(24)], "assay": [*"abcde"], "nm": range(300, 400, 5)}
    x = xr.DataArray(cells, axes, name="y").assign_coords({"<u>arm": ("who", ["<b>", "=B"] * 12)})
    x.to_dataframe().to_csv("my data.csv")
    command = ["cp", "my data.csv", "--modes", "assay,who,nm", "--value", "y", "-r", 2, "--json"]
    more = [
        "--n-init",
        3,
        "--samples",
        "who",
        "--split-half",
        "--report",
        "r.html",
        "--export",
        "out",
    ]
    first = json.loads(warpfit(*command, *more)[1])
    page, texts = Page("r.html"), " ".join(Page("r.html").texts)
    assert not {"u", "script"} & {*page.tags}
    parts = ["What was found", "How far to trust it", "Components", "Outliers", "Residuals"]
    assert [text for text in page.texts if text in parts] == parts
    for words in [
        "0.5 % of the cells missing",
        "peak at 3",
        "1 of 24 is an outlier: P5",
        "by <u>arm",
    ]:
        assert words in texts
    assert f"score of {first['split_half']['score']:.3f}" in texts
    assert f"numpy {np.__version__}" in texts
    assert rows_of("out/factor-1-who.csv")[2][::3] == ["P1", "'=B"]

    repeated = shlex.split(page.texts[page.texts.index("How to repeat it") + 2])
    again = json.loads(warpfit(*repeated[1:])[1])
    assert (repeated[-2], again | {"seconds": 0}) == ("--seed", first | {"seconds": 0})


def test_a_report_of_zeros_claims_nothing(warpfit):
    np.save("x.npy", np.zeros((5, 4, 3)))
    assert warpfit("cp", "x.npy", "-r", 2, "--report", "r.html")[0] == 0
    assert {"Nothing but zeros was fitted."} == {"Nothing but zeros was fitted.", "passed"} & {
        *Page("r.html").texts
    }


def test_tucker_chooses_from_a_range(warpfit):
    status, out, _ = warpfit("tucker", "x.npy", "-r", "1:4", "--json", "--report", "r.html")
    assert (status, json.loads(out)["rank"]) == (
        0,
        [*wf.select_rank(np.load("x.npy"), range(1, 5), model="tucker").rank],
    )


@pytest.mark.usefixtures("_long_table")
def test_a_report_holds_the_warnings_and_tucker_exports_its_core(warpfit):
    outputs = ["-o", "m", "--report", "r.html", "--export", "out"]
    status, _, err = warpfit(
        "tucker", *LONG, "-r", "2,none,3", "--center", 0, "--max-iter", 1, *outputs
    )
    assert (status, err.count("\n")) == (0, 1)
    assert any(text.startswith("Tucker did not converge") for text in Page("r.html").texts)
    core = pd.read_csv("out/core.csv").set_index(["mode_0", "mode_1", "mode_2"])["value"]
    assert distance(core.to_xarray().values, wf.load("m").core) < 1e-14
    assert "['core.csv'], from another fit" in warpfit("cp", *LONG, "-r", 1, "--export", "out")[2]


@pytest.mark.parametrize("more", [[], ["--consensus", "--n-init", 4]])
def test_nmf_chooses_its_rank_and_keeps_the_labels(more, warpfit):
    x = abs(low_rank((8, 40), 2, noise=0.02, draw="standard_exponential"))
    pd.DataFrame(x, GENES, [f"c{i}" for i in range(40)]).to_csv("m.tsv", sep="\t")
    outputs = ["-o", "m", "--report", "r.html", "--export", "out", "--seed", 0]
    status, out, _ = warpfit("nmf", "m.tsv", "--transpose", "-r", "1:3", *outputs, *more)
    assert (status, "Rank 2 has the lowest" in out) == (0, True)
    w, h = (pd.read_csv(f"out/factor-{n}.csv", index_col=0) for n in ("0-sample", "1-feature"))
    assert (w.index[7], distance(h.to_numpy() @ w.to_numpy().T, x) < 0.02) == ("c7", True)
    assert {*wf.gene_modules(wf.load("m"), mode=1).gene} <= {*GENES}
    strongest = GENES[h["component_0"].argmax()]
    assert any(text.startswith(strongest) for text in Page("r.html").texts)


@pytest.mark.usefixtures("_long_table")
def test_a_failed_write_keeps_the_earlier_file(warpfit, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    Path("r.html").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    status, _, err = warpfit("cp", *LONG, "-r", 1, "--report", "r.html")
    assert (status, "No space" in err, Path("r.html").read_text()) == (1, True, "earlier")
    assert sorted(os.listdir()) == ["long.csv", "r.html", "x.npy"]


@pytest.fixture
def table(warpfit):
    x, y = blobs(120, 3, 3, spread=0.15)
    found = pd.DataFrame(x * [1e-3, 1, 1e6], columns=["a", "b c", "d"])
    found = found.assign(site=np.tile(["north", "None"], 60), id=[f"s{i}" for i in range(120)])
    found["size"] = 500 + 40 * x[:, 1] + 20 * (found["site"] == "north")
    found["kind"] = np.array(["=cmd", "low", "07"])[y]
    found.loc[5, "a"] = np.nan
    found.to_csv("t.csv")
    found[found.columns[::-1]].to_csv("new.tsv", sep="\t", index=False)
    return found


@pytest.mark.parametrize("model", ["mlp", "mbp", "rbf", "svm"])
def test_train_and_predict_classes(model, table, warpfit, device):
    command = f"train t.csv --target kind --drop id,size --model {model} -o m --device {device}"
    status, out, _ = warpfit(*command.split(), "--seed", 0)
    assert (status, float(re.search(r"held-out accuracy (\S+)% on 24 rows", out)[1]) > 90) == (
        0,
        True,
    )
    assert warpfit("predict", "m", "new.tsv", "-o", "p.csv", "--keep", "id")[0] == 0
    header, *rows = rows_of("p.csv")
    assert (header, rows[3][0]) == (["id", "prediction"], "s3")
    labels = wf.load("m").predict(table)
    assert [row[1] for row in rows] == [label.replace("=", "'=") for label in labels]
    assert np.mean(labels == table["kind"]) > 0.95


@pytest.mark.parametrize("model", ["mlp", "mbp", "rbf", "svm"])
def test_train_and_predict_numbers(model, table, warpfit):
    command = f"train t.csv --target size --drop id --drop kind --model {model} -o m --json"
    assert json.loads(warpfit(*command.split(), "--seed", 0)[1])["r2"] > 0.9
    status, out, err = warpfit("predict", "m", "new.tsv")
    assert (status, out.split()[0], "R²" in err) == (0, "prediction", True)
    assert np.median(abs(np.array(out.split()[1:], float) - table["size"])) < 3


def test_codes_and_classes_that_look_missing(table, warpfit):
    doses = np.where(table["kind"] == "low", "5mg", "10mg")
    pd.DataFrame({"dose, mg": doses, "y": np.where(doses == "5mg", "None", "some")}).to_csv("t.csv")
    command = ["train", "t.csv", "--target", "y", "--model", "svm", "-o", "m"]
    assert "--text" in warpfit(*command)[2]
    _, out, err = warpfit(*command, "--text", '"dose, mg"')
    assert ("100.00%" in out, "'None' in column 'y' is taken as a class" in err) == (True, True)


def test_numbered_classes_settings_and_new_texts(table, warpfit):
    table.assign(kind=["NA", *np.unique(table["kind"], return_inverse=True)[1][1:]]).to_csv("t.csv")
    command = "train t.csv --target kind --drop id --model svm --set C=5 --set kernel=linear -o m"
    status, _, err = warpfit(*command.split())
    estimator = wf.load("m").estimator
    assert (status, "1 rows are left out" in err) == (0, True)
    assert (estimator.C, estimator.kernel, estimator.classes_.tolist()) == (5, "linear", [*"012"])
    pd.read_csv("t.csv").to_csv("floats.csv", index=False)  # 0 becomes 0.0
    assert json.loads(warpfit("predict", "m", "floats.csv", "--json")[1])["accuracy"] > 0.95
    table.assign(site="west").drop(columns="kind").to_csv("new.csv")
    facts = json.loads(warpfit("predict", "m", "new.csv", "--json")[1])
    assert (len(facts["predictions"]), "'west'" in facts["warnings"][0]) == (120, True)
    table.drop(columns="d").to_csv("new.csv")
    assert "no column 'd'" in warpfit("predict", "m", "new.csv")[2]


@pytest.mark.usefixtures("_long_table", "table")
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("cp x.npy -r 2", "say what to write"),
        ("cp x.npy -r 8:1 -o m", "--rank must be like"),
        ("cp x.npy -r 1:3 --init svd -o m", "leave out --init"),
        ("cp x.npy -r 2 --center gene -o m", "--center must be a mode"),
        ("cp x.npy -r 2 --center 0 --nonnegative -o m", "centred data has negative values"),
        ("cp x.npy -r 2 --report r.pdf", "Use r.html"),
        ("cp x.npy -r 2 --report r.html -o r.html", "the same name"),
        ("cp x.npy -r 2 --export x.npy", "needs a folder"),
        ("cp x.npy -r 2 --export . -o m --checkpoint ranks.csv", "could write over"),
        ("cp x.npy -r 2 --modes a,b --value c -o m", "only for .csv"),
        ("cp long.csv -r 2 -o m", "--modes"),
        ("train t.csv --target kind -o m", "--drop id"),
        ("train t.csv --target sort -o m", "no column 'sort'"),
        ("train t.csv --target id -o m", "too many to learn"),
        (
            "train t.csv --target kind --drop id --cv 3 --test-size 0.1 -o m",
            "leave out --test-size",
        ),
        ("train t.csv --target size --drop id --cv 61 -o m", "--cv 60 or less"),
        ("train t.csv --target kind --drop id --cv 100 -o m", "too few rows for 100 folds"),
        ("train t.csv --target kind --drop id --model tree -o m", "--model must be"),
        ("train t.csv --target kind --drop id --set depth=3 -o m", "Invalid parameter 'depth'"),
        ("train t.csv --target kind --drop id -o t.csv", "is the input file"),
        ("train x.npy --target kind -o m", "a table must be CSV"),
        ("predict x.npy t.csv", "not a warpfit model"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(arguments, words, warpfit):
    before = sorted(os.listdir())
    status, out, err = warpfit(*arguments.split())
    assert (status, out, err.count("\n"), sorted(os.listdir())) == (1, "", 1, before)
    assert words in err


def test_a_table_model_of_format_1_opens():
    model = wf.load(Path(__file__).parent.with_name("saved") / "tablemodel-format-1.safetensors")
    table = pd.DataFrame({"site": ["south"], "depth": [4.0]})
    assert model.predict(table) == pytest.approx([18], abs=0.1)


def test_a_table_model_holds_only_an_estimator(tmp_path):
    saved = Path(__file__).parent.with_name("saved") / "tablemodel-format-1.safetensors"
    kind, arrays, details = container.read(saved)
    container.write(tmp_path / "model", kind, arrays, details | {"kind": "read"})
    with pytest.raises(ValueError, match="it holds a 'read'"):
        wf.load(tmp_path / "model")
