"""`warpfit parafac2`, and `warpfit cp` of counts or under constraints."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from anndata import AnnData

import warpfit as wf
from tests.helpers import distance
from tests.shapes import counts, is_unimodal, peaks, ragged

pytestmark = pytest.mark.filterwarnings("default::UserWarning")

SLICES = ragged(8, 6, 2)[0]
NAMES, TESTS = [f"p{k}" for k in range(8)], [*"uvwxyz"]
VISITS = pd.concat(
    pd.DataFrame(own, columns=TESTS).assign(
        patient=name, day=7 * np.arange(len(own)), status=status
    )
    for own, name, status in zip(SLICES, NAMES, ["ill", "<b>well"] * 4, strict=True)
).reset_index(drop=True)


@pytest.fixture
def files(warpfit):
    VISITS.to_csv("visits.csv", index=False)
    VISITS.melt(["patient", "day"], TESTS, "test").to_csv("long.csv", index=False)
    np.savez("slices.npz", **dict(zip(NAMES, SLICES, strict=True)))
    for name, own in VISITS.groupby("patient"):
        own[TESTS].set_axis([f"day {day}" for day in own["day"]]).to_csv(f"{name}.csv")
    obs = VISITS[["patient", "status"]].set_axis(VISITS.index.astype(str))
    AnnData(scipy.sparse.csr_matrix(VISITS[TESTS]), obs).write_h5ad("cells.h5ad")


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    "words",
    [
        "visits.csv --groups Patient --about day",
        "long.csv --modes patient,day,test --value value",
        f"slices.npz --key {','.join(NAMES)}",
        " ".join(f"{name}.csv" for name in NAMES),
        "cells.h5ad --groups patient --about status",
    ],
)
def test_every_kind_of_file_gives_the_same_model(words, warpfit):
    status, out, err = warpfit("parafac2", *words.split(), "-r", 2, "-o", "model", "--json")
    assert (status, err, json.loads(out)["kind"]) == (0, "", "PARAFAC2")
    model = wf.load("model")
    assert [*model.labels[0]] == NAMES
    assert distance(model.factors[0], wf.parafac2(SLICES, 2).factors[0]) < 1e-3


@pytest.mark.usefixtures("files")
def test_from_a_table_of_visits_to_a_report(warpfit):
    words = "visits.csv --groups patient --about day -r 1:3 --n-init 4 --nonnegative-a --seed 0"
    outputs = "--split-half --report report.html --export out"
    status, out, _ = warpfit("parafac2", *words.split(), *outputs.split())
    assert (status, "PARAFAC2 of rank 2 of 8 slices of" in out) == (0, True)
    page = Path("report.html").read_text("utf-8")
    assert "Two halves along patient" in page
    assert "<b>well" not in page
    assert [*pd.read_csv("out/factor-0-patient.csv")] == [
        "patient",
        "component_0",
        "component_1",
        "status",
    ]
    assert pd.read_csv("out/factor-1-day.csv")[["day", "patient"]].equals(
        VISITS[["day", "patient"]]
    )


@pytest.mark.usefixtures("files")
def test_a_column_of_days_is_not_fitted_in_silence(warpfit):
    for name, words in [("visits.csv", "['day'] are fitted"), ("long.csv", "--modes and --value")]:
        status, _, err = warpfit("parafac2", name, "--groups", "patient", "-r", 1, "--json")
        assert (status, words in err) == (0, True)


def test_counts(warpfit):
    np.save("counts.npy", x := counts(mean=2)[0].astype(int))
    words = (
        "counts.npy -r 2:3 --loss poisson --n-init 3 --seed 0 --report report.html -o model --json"
    )
    status, out, _ = warpfit("cp", *words.split())
    fields = json.loads(out)
    assert (status, fields["rank"], fields["deviance"]) == (0, 3, wf.load("model").deviance)
    assert fields["deviance"] == pytest.approx(wf.cp(x, 3, loss="poisson").deviance, rel=1e-4)
    assert "Poisson CP of rank 3 has a deviance of" in Path("report.html").read_text("utf-8")


def test_constraints(warpfit):
    np.save("x.npy", peaks()[0])
    words = "x.npy -r 3 --unimodal 0 --l1 1=0.2 --smooth 2=0.1 --nonnegative -o model"
    status, out, _ = warpfit("cp", *words.split())
    assert (status, "Unimodal() along mode 0, L1(strength=0.2) along mode 1" in out) == (0, True)
    assert is_unimodal(wf.load("model").factors[0])


def test_the_days_of_a_long_table_are_sorted_for_a_constraint(warpfit):
    days = [0, 1, 4, 10, 2, 3]
    rows = [
        (who, day, size * (9 - abs(day - 2))) for size, who in enumerate("ab", 1) for day in days
    ]
    pd.DataFrame(rows, columns=["who", "day", "y"]).to_csv("long.csv", index=False)
    words = "long.csv --modes who,day --value y -r 1 --unimodal day -o model"
    assert warpfit("cp", *words.split())[0] == 0
    assert wf.load("model").labels[1].tolist() == [*map(str, sorted(days))]
    assert wf.load("model").rel_error < 1e-6


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("parafac2 p0.csv", "--groups COLUMN"),
        ("parafac2 visits.csv --groups donor", "no column 'donor'"),
        ("parafac2 cells.h5ad --groups donor", "no column 'donor'"),
        ("parafac2 slices.npz --key p0 --groups patient", "is neither"),
        ("parafac2 p0.csv p1.csv --groups patient", "for one matrix"),
        ("parafac2 p0.csv p1.csv --about day", "goes with --groups"),
        ("parafac2 p0.csv p1.csv -r 31", "slice 'p0' has"),
        ("cp x.npy --l1 0", "like time=0.5"),
        ("cp x.npy --smooth time=1", "--smooth must be"),
        ("cp x.npy --unimodal 0 --l1 0=1", "only one"),
        ("cp x.npy --unimodal 0 --loss poisson", "cannot go with constraints"),
    ],
)
def test_refusals(words, message, warpfit):
    command, *rest = words.split()
    status, _, err = warpfit(command, "-r", 2, *rest, "--json")
    assert (status, err.count("\n"), message in err) == (1, 1, True), err
