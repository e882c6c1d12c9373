"""`gene_programs` and its result."""

import hashlib
import pickle
from functools import cache, partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from anndata import AnnData, read_h5ad
from scipy.optimize import nnls
from sklearn.metrics import roc_auc_score

import warpfit as wf
from benchmarks.programs import by_cnmf, correlations, kang
from tests.helpers import distance
from tests.single_cell import COUNTS, SHARES, TABLE, adata
from warpfit.analysis import programs
from warpfit.analysis.programs import counts as counts_module
from warpfit.analysis.programs.starts import clusters_of, pool_of
from warpfit.data.storage import container

SAVED = Path(__file__).parents[1] / "saved/gene-programs-format-1.safetensors"
TABLES = ("usages", "scores", "spectra")
find = partial(wf.gene_programs, n_components=3, n_top_genes=45, n_init=6, random_state=0)


@cache
def result():
    return find(adata(), n_components=range(2, 6))


def difference(found, expected, cells=slice(None), genes=slice(None)):
    parts = zip(TABLES, (cells, genes, genes), strict=True)
    return max(
        distance(getattr(found, name).to_numpy()[part], getattr(expected, name))
        for name, part in parts
    )


def test_planted_programmes_are_found(device):
    found = find(adata(), n_components=range(2, 6), device=device)
    assert (found.n_components, found.recommended, [*found.table.index]) == (3, 3, [2, 3, 4, 5])
    assert found.table.error.is_monotonic_decreasing
    assert np.corrcoef(found.usages.T, SHARES.T)[:3, 3:].max(1).min() > 0.97
    assert sorted(
        sorted(int(g[1:]) // 12 for g in genes) for _, genes in found.top_genes(12).items()
    ) == [[module] * 12 for module in range(3)]
    assert np.allclose(found.usages.sum(axis=1), 1)
    assert found.usages.sum().is_monotonic_decreasing
    assert found.usages.index.equals(TABLE.index)
    assert found.scores.index.equals(TABLE.columns)


def test_each_step_is_that_of_a_dense_reference():
    def fitted(a, rows):
        return np.array([nnls(a, row)[0] for row in rows])

    def shares(rows):
        return rows / rows.sum(1, keepdims=True)

    found, tpm = result(), 1e6 * shares(COUNTS)
    mean, fano = tpm.mean(0), tpm.var(0) / tpm.mean(0)
    middle = [(np.quantile(v, 0.1) < v) & (v < np.quantile(v, 0.9)) for v in (mean, fano)]
    least = (tpm.std(0) / mean)[mean.argsort()[-20:]].min()
    top = np.sort(
        (fano / (least**2 * mean + np.median(fano[middle[0] & middle[1]]))).argsort()[-45:]
    )
    assert found.genes.equals(TABLE.columns[top])

    components = shares(clusters_of(pool_of(found._starts.components[3]), 0.5).medians.numpy())
    scaled = (COUNTS / COUNTS.std(0))[:, top]
    unscaled = fitted(components.T, scaled)
    assert found.table.error[3] == pytest.approx(distance(unscaled @ components, scaled), 1e-5)
    spectra = fitted(shares(unscaled), tpm.T)
    scores = np.linalg.lstsq(unscaled, (tpm - mean) / tpm.std(0))[0].T
    usages = shares(fitted((spectra.T / tpm.std(0)).T[top], (tpm / tpm.std(0))[:, top]))
    order = np.argsort(-usages.sum(0))
    for name, expected in zip(TABLES, (usages, scores, spectra), strict=True):
        assert distance(getattr(found, name), expected[:, order]) < 1e-6, name


def backed(x):
    AnnData(x).write_h5ad("x.h5ad")
    return read_h5ad("x.h5ad", backed="r")


def repeated(x):
    """Each count as so many entries of 1, which would overflow their type."""
    places = (np.repeat(index, x[x > 0]) for index in x.nonzero())
    return sp.coo_array((np.ones(x.sum(), bool), tuple(places)), x.shape)


FORMS = {
    "array": np.asarray,
    "lists": np.ndarray.tolist,
    "table": pd.DataFrame,
    "csr": sp.csr_matrix,
    "csc": lambda x: sp.csc_array(x.astype("f4")),
    "repeated": repeated,
    "torch": torch.tensor,
    "torch sparse": lambda x: torch.tensor(x).to_sparse_csr(),
    "backed": backed,
    "backed csr": lambda x: backed(sp.csr_matrix(x)),
    "backed csc": lambda x: backed(sp.csc_matrix(x)),
    "hdf5": lambda x: h5py.File("x.h5", "w").create_dataset("x", data=x, compression="gzip"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_blocks(form, monkeypatch, tmp_path):
    expected = result()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(counts_module, "_ENTRIES_A_BLOCK", 2000)
    monkeypatch.setattr(programs, "_MOST_COPIED", 0)
    assert difference(find(FORMS[form](COUNTS)), expected) < 1e-4


def test_the_counts_are_left_alone():
    for x in (sp.csr_matrix(COUNTS.astype(float)), COUNTS.astype(float)):
        find(x).transform(x)
        assert abs(x - COUNTS).max() == 0


def test_little_memory_streams_and_gives_the_same(device):
    tall = np.tile(COUNTS, (10, 1))
    options = {"n_init": 2, "dtype": "float64", "device": device}
    assert difference(find(tall, max_memory="2MB", **options), find(tall, **options)) < 1e-6


def test_select_fits_nothing_and_outlives_a_change_of_the_data(monkeypatch):
    data = adata()
    first, alone = find(data, n_components=[3, 4]), find(data, n_components=4)
    data.X.data[:] = 1
    monkeypatch.setattr(programs, "pooled_components", None)
    assert difference(first.select(4), alone) == 0
    assert difference(first.select(4).select(3), first) == 0
    strict = first.select(4, density_threshold=0.1)
    assert (strict._labels < 0).sum() > (alone._labels < 0).sum()
    assert strict.select(3).density_threshold == 0.1
    with pytest.raises(ValueError, match="n_components must be 3 or 4, not 9"):
        first.select(9)


def test_large_counts_are_not_kept(monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "_MOST_COPIED", 0)
    first = find(data := adata(), n_components=[2, 3])
    wf.save(first, tmp_path / "m")
    for later in (wf.load(tmp_path / "m"), pickle.loads(pickle.dumps(first))):
        with pytest.raises(ValueError, match="Give them again"):
            later.select(2)
        assert difference(later.select(2, counts=data), first.select(2)) == 0
    data.X.data[:] = 1
    with pytest.raises(ValueError, match="may have been normalised since"):
        first.select(2)
    with pytest.raises(ValueError, match="cells and genes that were fitted"):
        first.select(2, counts=adata()[1:])


def test_it_is_saved_whole(tmp_path):
    wf.save(result(), tmp_path / "m")
    for loaded in (wf.load(tmp_path / "m"), pickle.loads(pickle.dumps(result()))):
        for name in (*TABLES, "table", "stability", "carriers", "genes"):
            assert getattr(loaded, name).equals(getattr(result(), name)), name
        assert difference(loaded.select(4), result().select(4)) == 0


def test_a_file_of_format_1_still_opens(tmp_path):
    """Fitted to the first 60 cells, for k of 2 and 3."""
    saved = wf.load(SAVED)
    assert distance(saved.transform(TABLE[:60]), saved.usages) < 1e-6
    assert difference(saved.select(2).select(3), saved) < 1e-6
    kind, arrays, details = container.read(SAVED)
    for name in arrays:
        container.write(tmp_path / "m", kind, arrays | {name: arrays[name][..., 1:]}, details)
        with pytest.raises(ValueError, match="is damaged"):
            wf.load(tmp_path / "m")


def test_empty_cells_and_genes_change_nothing():
    x = np.insert(np.insert(COUNTS, 5, 0, 0), 70, 0, 1)
    with pytest.warns(UserWarning, match="1 cells have no counts.*: 5"):
        found = find(x)
    assert difference(found, result(), np.arange(len(x)) != 5, np.arange(x.shape[1]) != 70) < 1e-6
    assert wf.plot.usages(found).axes[0].get_xticklabels()[-1].get_text() == "none (1)"
    assert not any(
        t.any() for t in (found.usages.loc[5], found.scores.loc[70], found.spectra.loc[70])
    )


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_gene_names_are_told_apart():
    data = AnnData(TABLE.rename(columns={"G13": "G1"}))
    with pytest.warns(UserWarning, match="repeats the gene names G1"):
        found = find(data)
    assert difference(found, result()) < 1e-6
    assert found.scores.index[13] == "G1-1"
    found.annotate(data)
    assert np.array_equal(data.varm["program_scores"], found.scores)
    # With one of the two gone, the other could be either.
    with pytest.warns(UserWarning, match="1 genes match none.*: G1"):
        found.annotate(data := data[:, 2:].copy())
    assert np.isnan(data.varm["program_scores"]).any(1).nonzero()[0].tolist() == [11]
    with pytest.warns(UserWarning, match="lacks 3 of the 45"):
        found.transform(data)


def test_a_layer_and_the_users_genes():
    data, chosen = adata(), result().genes
    data.layers["counts"], data.X = data.X, data.X.log1p()
    flags = pd.Series(TABLE.columns.isin(chosen), TABLE.columns)
    for genes in (chosen[::-1], {*chosen}, flags[::-1], [*flags]):
        assert difference(find(data, layer="counts", genes=genes, n_top_genes=5), result()) < 1e-6
    data.raw = adata()
    assert difference(find(data[:, :9].raw), result()) < 1e-6
    with pytest.warns(UserWarning, match="1 of the 46 genes given are not in the data.*: XIST"):
        assert find(TABLE, genes=[*chosen, "XIST"]).genes.equals(chosen)
    with pytest.warns(UserWarning, match="never vary.*: silent"):
        assert find(TABLE.assign(silent=0), genes=[*chosen, "silent"]).genes.equals(chosen)


BARCODES = [f"AAACCTGAGAAG{number}-1" for number in range(len(COUNTS))]


@pytest.mark.parametrize(
    ("x", "options", "words"),
    [
        (np.log1p(TABLE), {}, "seems logged.*layer='counts'"),
        (np.log2(1 + 1e6 * TABLE.div(TABLE.sum(axis=1), axis=0)), {}, "seems logged"),
        ((TABLE - TABLE.mean()) / TABLE.std(), {}, "for cell C0 and gene G.*centred and scaled"),
        (TABLE / TABLE.std(), {}, "logged or scaled"),
        (TABLE.mask(TABLE.max(axis=None) == TABLE), {}, "has nan for cell C"),
        (TABLE.set_axis(BARCODES).T, {}, "are barcodes.*Transpose"),
        (0 * COUNTS, {}, "at least 2 cells with counts"),
        (1 + 0 * COUNTS, {}, "no gene of counts varies"),
        (COUNTS[:0], {}, "must be cells x genes"),
        (COUNTS[None], {}, "must be a matrix"),
        ("x.h5ad", {}, "is a path"),
        (TABLE, {"layer": "counts"}, "only for an AnnData"),
        (adata(), {"layer": "counts"}, "no layer 'counts'"),
        (TABLE, {"genes": ["g1", "g2"]}, "2 of the 2 genes.*The data has G0"),
        (TABLE, {"genes": "G1"}, "must be a list"),
        (TABLE, {"genes": [True]}, "1 booleans"),
        (TABLE, {"n_components": 46}, "45 genes to fit are too few"),
        (TABLE, {"n_components": 0}, "n_components must be at least 1"),
        (TABLE, {"n_components": 2.5}, "n_components must be"),
        (TABLE, {"density_threshold": 0}, "above 0"),
        (TABLE, {"device": "gpu"}, "device must be"),
    ],
)
def test_bad_input(x, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        find(x, **options)


def test_estimated_counts_are_taken_with_a_warning():
    with pytest.warns(UserWarning, match="has fractions"):
        assert distance(find(COUNTS * 1.5).usages, result().usages) < 1e-4


def test_new_cells_are_scored_by_gene_name():
    fitted = result()
    new = TABLE.iloc[5:9, ::-1].assign(XIST=7)
    for given in (new, AnnData(new), COUNTS[5:9]):
        assert distance(fitted.transform(given), fitted.usages[5:9]) < 1e-6
    assert fitted.transform(new).index.equals(new.index)
    with pytest.warns(UserWarning, match="lacks 6 of the 45"):
        assert distance(fitted.transform(TABLE.iloc[:, 6:]), fitted.usages) < 0.05
    for bad, words in [
        (TABLE.rename(columns=str.lower), "lacks 45 of the 45.*It has g0"),
        (COUNTS[:, 1:], "only if both have names"),
        (np.log1p(TABLE), "new has fractions"),
    ]:
        with pytest.raises(ValueError, match=words):
            fitted.transform(bad)


def test_annotate_matches_by_name_and_can_be_written(tmp_path):
    data, fitted = adata()[::-2, 3:].copy(), result()
    fitted.select(5).annotate(data)
    fitted.annotate(data)
    data.write_h5ad(tmp_path / "x.h5ad")
    data = read_h5ad(tmp_path / "x.h5ad")
    assert [*data.obs] == ["type", "program_0", "program_1", "program_2", "program"]
    assert np.array_equal(data.obsm["X_program"], fitted.usages[::-2])
    assert [*data.obs["program"]] == [*fitted.usages[::-2].idxmax(axis=1)]
    assert np.array_equal(data.varm["program_spectra"], fitted.spectra[3:])
    assert [*data.var_names[data.var["program_gene"]]] == [*fitted.genes[3:]]
    assert [*data.uns["program"]["table"]["k"]] == [2, 3, 4, 5]

    data.obs_names = ["new", *data.obs_names[1:]]
    with pytest.warns(UserWarning, match="1 cells match none"):
        fitted.annotate(data, key_added="nmf")
    assert data.obs[["nmf", "nmf_0"]].isna().sum().tolist() == [1, 1]
    with pytest.raises(ValueError, match="For new cells, use transform"):
        fitted.annotate(AnnData(COUNTS))
    with pytest.raises(ValueError, match="has its own 'type'"):
        fitted.annotate(data, key_added="type")


def test_figures():
    fitted, types = result(), adata().obs["type"]
    assert wf.plot.rank_choice(fitted).get_suptitle() == "k = 3 is recommended"
    distances = wf.plot.consensus(fitted).axes[0].images[0].get_array()
    assert np.array_equal(distances < 0.1, np.kron(np.eye(3), np.ones((6, 6))))
    means = wf.plot.usages(fitted, types[::-1]).axes[0].images[0].get_array()
    assert distance(means, fitted.usages.groupby(types, observed=True).mean().T) < 1e-14
    assert wf.gene_modules(fitted, mode="gene").gene.isin(TABLE.columns[:36]).all()
    with pytest.raises(ValueError, match="at most 60"):
        wf.plot.usages(fitted, range(len(COUNTS)))


@pytest.mark.filterwarnings("ignore:.*each of the programmes")
def test_interferon_in_blood_cells(data, device):
    cells = kang(data)
    found = wf.gene_programs(cells, 10, n_init=20, random_state=0, device=device)
    genes = " ".join(sorted(found.genes)).encode()
    assert hashlib.sha256(genes).hexdigest()[:16] == "6b9f3ee89ac66579"  # those of cNMF 1.7.1
    tops = found.top_genes(20)
    (name,) = [name for name in tops if {"ISG15", "ISG20", "IFIT3"} <= {*tops[name]}]
    assert roc_auc_score(cells.obs["stimulated"], found.usages[name]) > 0.9


@pytest.mark.filterwarnings("ignore")
def test_beside_cnmf(data, tmp_path):
    pytest.importorskip("cnmf")
    (cells := kang(data)).write_h5ad(tmp_path / "x.h5ad")
    genes, *tables = by_cnmf(tmp_path / "x.h5ad", 10, 20)
    found = wf.gene_programs(cells, 10, n_init=20, random_state=0)
    assert [*found.genes] == genes
    assert correlations(found, *tables)[found.stability > 0.9].min() > 0.98
