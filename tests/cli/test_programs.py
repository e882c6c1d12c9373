"""`warpfit programs`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from anndata import read_h5ad, settings

import warpfit as wf
from tests.helpers import distance
from tests.single_cell import TABLE, adata
from warpfit.cli.single_cell import read_groups
from warpfit.io.arrays import read_labelled
from warpfit.io.paths import ReadOptions

QUICK = ("--n-top-genes", 45, "--n-init", 4, "--seed", 0)


def expected(ranks=3):
    return wf.gene_programs(TABLE, ranks, n_top_genes=45, n_init=4, random_state=0)


def test_from_an_h5ad_to_every_output_and_another_k(warpfit):
    data = adata()
    data.var_names = ["<b>=G0", "=1+1", *data.var_names[2:]]
    data.obs["cluster"] = pd.array([10, 9, None] * 50)
    data.layers["counts"], data.X = data.X, data.X.log1p()
    data.obs["note"] = pd.array(["a", None] * 75, "string")
    with settings.override(allow_write_nullable_strings=True):
        data.write_h5ad("x.h5ad", convert_strings_to_categoricals=False)
    source = ("x.h5ad", "--layer", "counts")
    outputs = ("-o", "m", "--report", "r.html", "--export", "out", "--annotate", "y.h5ad")
    status, text, errors = warpfit(
        "programs", *source, "-k", "2:4", *QUICK, "--by", "type,cluster", *outputs
    )
    assert (status, errors, "3 gene programmes in 150 cells x 80 genes" in text) == (0, "", True)

    usages, page = expected().usages, Path("r.html").read_text("utf-8")
    assert distance(wf.load("m").usages, usages) < 1e-4
    assert distance(pd.read_csv("out/usages.csv", index_col="cell"), usages) < 1e-4
    assert pd.read_csv("out/scores.csv").gene[1] == "'=1+1"
    assert (page.count("<img"), "<b>" in page, "&lt;b&gt;=G0" in page) == (4, False, True)
    annotated = read_h5ad("y.h5ad")
    assert distance(annotated.obsm["X_program"], usages) < 1e-4
    assert (annotated.layers["counts"] != data.layers["counts"]).nnz == 0

    found = json.loads(warpfit("programs", "m", "-k", 2, "--json", "-o", "m2")[1])
    assert (found["rank"], found["recommended"], found["device"]) == (2, 3, None)
    assert distance(wf.load("m2").usages, expected(2).usages) < 1e-4


def test_a_10x_folder_a_table_and_a_list_of_genes(warpfit):
    (folder := Path("10x")).mkdir()
    scipy.io.mmwrite(folder / "matrix.mtx", adata().X.T.astype(int))
    (folder / "barcodes.tsv").write_text("\n".join(TABLE.index))
    (folder / "genes.tsv").write_text("\n".join(f"id\t{gene}" for gene in TABLE))
    TABLE.T.to_csv("x.tsv", sep="\t")
    Path("genes.txt").write_text("\ufeff" + "\r\n".join(expected().genes) + "\r\n\r\n", "utf-8")
    for source in (
        ["10x", "--annotate", "y.h5ad"],
        ["x.tsv", "--transpose", "--genes", "genes.txt"],
    ):
        assert warpfit("programs", *source, "-k", 3, *QUICK, "-o", "m")[::2] == (0, "")
        assert distance(wf.load("m").usages, expected().usages) < 1e-4
    annotated = read_h5ad("y.h5ad")
    assert (annotated.obs["program"].nunique(), annotated.X.dtype) == (3, np.float32)


def test_groups_keep_their_order_and_are_matched_by_name(tmp_path):
    data, hours = adata()[::-1].copy(), ["ctrl", "2h", "12h"]
    data.obs["time"] = pd.Categorical.from_codes(np.arange(150) % 4 - 1, hours)
    data.obs["dose"] = [10.0, 0.5, 2.0] * 50
    data.write_h5ad(path := tmp_path / "x.h5ad")
    labelled = read_labelled([path], ReadOptions(), lazy=True)
    time, dose = read_groups(path, labelled, ["time", "dose"], expected())
    assert time.equals(data.obs["time"].set_axis(time.index))
    assert (time.index[0], [*dose.cat.categories]) == ("C149", ["0.5", "2.0", "10.0"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("x.h5ad", "give --rank"),
        ("x.npy -k 2", "must hold a matrix"),
        ("logged.npy -k 2", "seems logged"),
        ("x.h5ad -k 2 --layer raw", "no array of numbers 'layers/raw'"),
        ("x.h5ad -k 2 --by kind", "no column 'kind', only ['type', 'depth']"),
        ("x.h5ad -k 2 --by depth", "--by depth: the cells are in 150 groups"),
        ("logged.npy -k 2 --by type", "--by needs an .h5ad"),
        ("x.h5ad -k 2 --annotate x.h5ad", "is the input file"),
        ("x.h5ad -k 2 --annotate y.csv", "Use y.h5ad"),
        ("x.h5ad -k 2 --counts x.h5ad", "--counts goes with a result"),
        ("m -k 7", "one of the k in m: [2, 3]"),
        ("m --n-init 9", "leave out --n-init"),
        ("m --by type", "Give its file with --counts"),
        ("x.h5ad -k 2 --by type --transpose", "of cells x genes"),
    ],
)
def test_mistakes_are_named_before_the_fit(words, message, warpfit, monkeypatch):
    (data := adata()).obs["depth"] = np.arange(150)
    data.write_h5ad("x.h5ad")
    np.save("logged.npy", np.log1p(TABLE))
    Path("m").write_bytes(
        (Path(__file__).parents[1] / "saved/gene-programs-format-1.safetensors").read_bytes()
    )
    monkeypatch.setattr("warpfit.analysis.programs.pooled_components", None)
    status, _, errors = warpfit("programs", *words.split(), "--report", "r.html")
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors
