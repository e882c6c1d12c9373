"""`train` and `predict`: probabilities, scores, dates, and text with many values."""

import io
import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.metrics import classification_report
from sklearn.preprocessing import TargetEncoder

import warpfit as wf
from tests.helpers import blobs
from warpfit.data.storage import container
from warpfit.estimators.table import TableModel

pytestmark = pytest.mark.filterwarnings("default::UserWarning")

SAVED = Path(__file__).parent.with_name("saved")
X, CODES = blobs(150, 2, 3, spread=0.1)
FLOWERS = pd.DataFrame(X * [0.01, 100] + [5, 900], columns=["a", "b"])
KINDS = np.array(["=rose", "iris", "07"])[CODES]
HOURS = np.random.default_rng(0).integers(0, 2 * 365 * 24, 600)
TIMES = pd.Series(pd.Timestamp("2022-01-01") + pd.to_timedelta(HOURS, "h"))
WEEKEND = np.where(TIMES.dt.weekday > 4, "rest", "work")


@pytest.fixture
def train(warpfit):
    def run(table, options="", file="t.csv"):
        if table is not None:
            pd.DataFrame(table).to_csv(file, index=False)
        command = f"train {file} --target y -o m --seed 0 --json {options}"
        status, out, err = warpfit(*command.split())
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def predict(warpfit):
    def run(table, options=""):
        pd.DataFrame(table).to_csv("new.csv", index=False)
        status, out, err = warpfit("predict", "m", "new.csv", "--json", *options.split())
        return json.loads(out) if status == 0 else err

    return run


@pytest.fixture
def fits(monkeypatch):
    """The estimator's parameters, the table and the model of each fit."""
    seen, fitted = [], TableModel.fitted

    def record(estimator, table, y):
        seen.append((estimator.get_params(), table, fitted(estimator, table, y)))
        return seen[-1][-1]

    monkeypatch.setattr(TableModel, "fitted", record)
    return seen


@pytest.mark.parametrize("kind", ["mlp", "mbp", "svm"])
def test_probabilities(kind, train, predict, warpfit):
    train(FLOWERS.assign(y=KINDS), f"--model {kind}")
    model = wf.load("m")
    found = model.predict_proba(FLOWERS[["b", "a"]])
    assert model.classes_.tolist() == ["07", "=rose", "iris"]
    assert found.sum(1) == pytest.approx(1, abs=1e-5)
    assert found[KINDS[:, None] == model.classes_].mean() > 0.8
    in_json = pd.DataFrame(predict(FLOWERS, "--probabilities")["probabilities"])
    assert in_json[model.classes_].to_numpy() == pytest.approx(found)
    printed = pd.read_csv(io.StringIO(warpfit("predict", "m", "t.csv", "--probabilities")[1]))
    assert [*printed] == ["prediction", *(f"probability_{name}" for name in model.classes_)]
    assert printed.iloc[:, 1:].to_numpy() == pytest.approx(found)


def test_only_the_saved_svm_pays_for_probabilities(train, fits):
    train(FLOWERS.assign(y=KINDS), "--model svm --cv 2 --set probability=True")
    assert [parameters["probability"] for parameters, *_ in fits] == [False, False, True]


@pytest.mark.parametrize(
    ("y", "options", "words"),
    [
        (KINDS, "--model rbf", "--model mlp, mbp or svm"),
        (KINDS, "--model svm --set probability=False", "Train it again"),
        (X[:, 0], "--model rbf", "--task classify"),
    ],
)
def test_a_model_without_probabilities_says_what_to_do(y, options, words, train, predict):
    train(FLOWERS.assign(y=y), options)
    error = predict(FLOWERS, "--probabilities")
    assert (words in error, error.count("\n")) == (True, 1)


def test_a_released_svm_has_no_probabilities():
    model = pickle.loads((SAVED / "pickles-format-1" / "table-svm.pkl").read_bytes())
    with pytest.raises(ValueError, match="Train it again"):
        model.predict_proba(FLOWERS)


@pytest.mark.parametrize("form", [pd.DataFrame, np.asarray, lambda table: table.to_numpy()[:1]])
def test_the_inner_estimator_warns_of_the_raw_table(form, train):
    train(FLOWERS.assign(y=KINDS))
    for model in (wf.load("m"), pickle.loads(pickle.dumps(wf.load("m")))):
        with pytest.warns(UserWarning, match="TableModel.predict_proba|feature names") as seen:
            model.estimator.predict_proba(form(FLOWERS))
        assert ("TableModel" in str(seen[0].message), seen[0].filename) == (True, __file__)


@pytest.mark.parametrize("table", [FLOWERS, (FLOWERS - FLOWERS.mean()) / FLOWERS.std()])
def test_the_inner_estimator_takes_encoded_rows_and_a_new_fit_in_silence(table, train):
    train(table.assign(y=KINDS), "--model svm")
    model = wf.load("m")
    encoded = (table.to_numpy() - model.means) / model.scales
    with warnings.catch_warnings(action="error"):
        for rows in (slice(None), CODES == 0, *([i] for i in range(20))):
            found = model.estimator.predict_proba(encoded[rows])
            assert found == pytest.approx(model.predict_proba(table)[rows], abs=1e-5)
        assert model.estimator.fit(table, KINDS).predict(table).shape == KINDS.shape


def test_each_class_is_scored(train, predict, warpfit):
    facts = train(FLOWERS.assign(y=KINDS), "--model rbf")
    assert sum(score["rows"] for score in facts["per_class"].values()) == facts["held_out_rows"]
    true = np.r_[["lily"] * 3, np.roll(KINDS, 1)[3:60], KINDS[60:]]
    facts = predict(FLOWERS.assign(y=np.char.replace(true, "iris", "IRIS")))
    report = classification_report(true, facts["predictions"], output_dict=True, zero_division=0)
    assert facts["per_class"].pop("lily") == {"precision": None, "recall": 0, "f1": 0, "rows": 3}
    assert len(facts["per_class"]) == 3
    for name, score in facts["per_class"].items():
        assert [*score.values()] == pytest.approx([*report[name].values()])
    lines = [line.split() for line in warpfit("predict", "m", "new.csv")[2].splitlines()]
    assert lines[1] == ["class", "precision", "recall", "F1", "rows"]
    assert lines[-1] == ["lily", "-", "0.000", "0.000", "3"]


def test_cross_validation_of_classes(train, fits):
    facts = train(table := FLOWERS.assign(y=KINDS), "--model rbf --cv 5")
    accuracies = [fold["accuracy"] for fold in facts["folds"]]
    assert facts["accuracy"] == pytest.approx(np.mean(accuracies))
    assert facts["accuracy_std"] == pytest.approx(np.std(accuracies, ddof=1))
    rows = {name: score["rows"] for name, score in facts["per_class"].items()}
    assert rows == table["y"].value_counts().to_dict()
    held = [table.drop(part.index) for _, part, _ in fits[:5]]
    assert pd.concat(held).sort_index().equals(table)
    assert np.ptp([part["y"].value_counts().sort_index() for part in held], 0).max() <= 1
    for _, part, model in fits:
        assert model.means == pytest.approx(part.mean().to_numpy(), rel=1e-12)
    assert train(table, "--model rbf --cv 5")["folds"] == facts["folds"]


def test_cross_validation_of_numbers_in_text(train, warpfit):
    facts = train(FLOWERS.assign(y=1e6 + 1e3 * X[:, 0]), options := "--model svm --cv 3")
    out = warpfit(*f"train t.csv --target y -o m --seed 0 {options}".split())[1]
    assert (facts["kind"], facts["r2"] > 0.9, len(facts["folds"])) == ("SVR", True, 3)
    assert f"cross-validated R² {facts['r2']:.4f} ± {facts['r2_std']:.4f}" in out


def test_a_class_of_one_row(train, warpfit):
    facts = train(FLOWERS.assign(y=["lily", *KINDS[1:]]), "--model svm --cv 3")
    assert facts["per_class"]["lily"]["recall"] == 0
    assert facts["warnings"] == ["some folds lack the class 'lily', which has fewer than 3 rows"]
    FLOWERS.assign(y=["lily"] + ["iris"] * 149).to_csv("t.csv")
    assert "Leave out --cv" in warpfit("train", "t.csv", "--target", "y", "-o", "m", "--cv", 3)[2]


@pytest.mark.parametrize(
    "y",
    [
        WEEKEND,
        np.where(TIMES.dt.month.isin([12, 1, 2]), "winter", "other"),
        np.where(TIMES.dt.hour.between(6, 21), "day", "night"),
        TIMES.dt.year,
    ],
    ids=["weekday", "season", "time of day", "trend"],
)
def test_what_a_date_tells(y, train):
    assert train({"when": TIMES, "y": y}, "--model svm --set C=10")["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("times", "inputs"),
    [
        (TIMES.dt.date, "trend, season, weekday"),
        (TIMES.dt.strftime("%Y-%m"), "trend, season"),
        (TIMES.dt.time, "trend, time of day"),
        (TIMES.dt.strftime("%d.%m.%Y"), "trend, season, weekday (day first)"),
    ],
)
def test_only_what_varies_is_an_input(times, inputs, train):
    assert train({"when": times, "y": WEEKEND}, "--model rbf")["encodings"] == {"when": inputs}


def test_every_form_of_dates_gives_the_same_model(train):
    table = pd.DataFrame({"when": TIMES.mask(HOURS % 50 == 0), "y": HOURS / 7})
    table.to_excel("t.xlsx", index=False)
    table.to_parquet("t.parquet")
    table.to_csv("us.csv", index=False, date_format="%m/%d/%y %I:%M %p", na_rep="NA")
    train(table, "--model rbf")
    expected = wf.load("m").predict(table)
    for file in ("t.xlsx", "t.parquet", "us.csv"):
        train(None, "--model rbf", file)
        assert wf.load("m").predict(table) == pytest.approx(expected)
    assert wf.load("m").predict(pd.read_csv("us.csv")) == pytest.approx(expected)
    assert wf.load("m").predict(table.astype(object)) == pytest.approx(expected)


def test_the_order_of_day_and_month_is_remembered(train, predict):
    train({"when": TIMES.dt.strftime("%d/%m/%Y"), "y": WEEKEND}, "--model rbf")
    new = pd.DataFrame({"when": ["01/04/2023"]})  # a Saturday, or else a Wednesday
    assert predict(new)["predictions"] == wf.load("m").predict(new).tolist() == ["rest"]
    assert predict(new, "--month-first")["predictions"] == ["work"]
    assert predict({"when": ["2023-01-04"]})["predictions"] == ["work"]
    error = predict({"when": ["01/04/2023", "04/13/2023"]})
    assert "line 3 has '04/13/2023' in column 'when', which does not have the day first" in error


def test_ambiguous_dates_need_an_option(train, predict, warpfit):
    early = TIMES.dt.day <= 12
    train({"when": TIMES[early].dt.date, "y": WEEKEND[early]}, "--model rbf")
    assert "--day-first or --month-first" in predict({"when": ["01/04/2023"]})
    table = {"when": TIMES[early].dt.strftime("%m/%d/%Y"), "y": WEEKEND[early]}
    assert train(table, "--model rbf --month-first")["accuracy"] > 0.95
    status, _, err = warpfit("train", "t.csv", "--target", "y", "-o", "m")
    assert (status, "--day-first or --month-first" in err) == (1, True)


@pytest.mark.parametrize("numbers", [TIMES.dt.strftime("%Y%m%d"), 44562 + HOURS // 24])
def test_dates_that_are_numbers_give_a_warning(numbers, train):
    (warning,) = train({"order_date": numbers, "y": WEEKEND}, "--model rbf")["warnings"]
    assert "gives only a trend" in warning
    assert train(None, "--model rbf --keep order_date")["warnings"] == []


def test_time_zones(train, predict):
    paris = TIMES.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")
    train({"when": paris, "y": HOURS % 24 + 0.5}, "--model rbf")
    facts, tokyo = predict({"when": paris}), paris.dt.tz_convert("Asia/Tokyo").to_frame("when")
    assert facts["warnings"] == []
    assert wf.load("m").predict(tokyo) == pytest.approx(facts["predictions"])
    assert "has no time zone, but had one" in predict({"when": TIMES})["warnings"][0]


def test_dates_beyond_those_of_training(train, predict):
    train({"when": TIMES.dt.date, "y": WEEKEND}, "--model rbf")
    assert predict({"when": ["2024-06-01"]})["warnings"] == []
    assert "far outside the dates of training" in predict({"when": ["2042-06-01"]})["warnings"][0]
    train(FLOWERS.assign(when="2024-01-01", y=KINDS), "--model rbf")
    assert predict(FLOWERS.assign(when="2030-01-01", y=KINDS))["accuracy"] > 0.9


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_a_column_of_many_values(classes, train, predict):
    towns = np.random.default_rng(0).integers(0, 300, 2400)
    y = towns % classes if classes else towns / 7
    facts = train({"town": [f"town{town}" for town in towns], "y": y}, "--model rbf")
    assert facts["accuracy" if classes else "r2"] > 0.9
    assert wf.load("m").estimator.n_features_in_ == (3 if classes == 3 else 1)
    facts = predict({"town": ["TOWN7", "town7", "new", ""], "other": 1})
    first, second, new, missing = facts["predictions"]
    assert (first, new, facts["warnings"]) == (second, missing, [])
    assert "'new', which training did not see" in predict({"town": ["new"]})["warnings"][0]


def test_target_encoding_is_scikit_learns_and_does_not_leak(monkeypatch):
    generator, seen = np.random.default_rng(0), []
    table = pd.DataFrame({"town": generator.integers(0, 1000, 2000).astype(str)})
    y = pd.Series(generator.normal(size=2000), name="y")
    monkeypatch.setattr(wf.RBFRegressor, "fit", lambda _, x, y: seen.extend([x[:, 0], y]))
    found = TableModel.fitted(wf.RBFRegressor(), table, y)._inputs(table)
    expected = TargetEncoder(smooth=5).fit(table, seen[1]).transform(table)
    assert found == pytest.approx(expected)
    assert abs(np.corrcoef(seen)[0, 1]) < 0.1 < 0.5 < np.corrcoef(found[:, 0], y)[0, 1]


def test_a_column_that_nearly_identifies_the_rows_is_refused(warpfit):
    FLOWERS.assign(who=[f"Ann Lee{i % 145}" for i in range(150)], y=KINDS).to_csv("t.csv")
    status, _, err = warpfit("train", "t.csv", "--target", "y", "-o", "m")
    assert (status, "145 different texts in 150 rows" in err) == (1, True)


@pytest.mark.parametrize("kind", ["mlp", "mbp", "rbf", "svm"])
def test_free_text(kind, train, predict):
    generator = np.random.default_rng(0)
    words = generator.choice([f"word{i}" for i in range(60)], (300, 3))
    notes = np.c_[words, ["lovely", "broken"] * 150]
    table = pd.DataFrame({"note": [*map(" ".join, notes)], "size": [None, 1, 2] * 100})
    facts = train(table.assign(y=["good", "bad"] * 150), f"--model {kind}")
    assert (facts["encodings"], facts["accuracy"] > 0.9) == ({"note": "the TF-IDF of 62 words"}, 1)
    new = {"note": ["It came BROKEN!", "Lovely, thanks", ""], "size": 1}
    assert predict(new)["predictions"][:2] == ["bad", "good"]
    assert scipy.sparse.issparse(wf.load("m")._inputs(table))


ENCODED = SAVED / "tablemodel-encoders-format-1.safetensors"


def test_a_saved_model_with_each_encoding_gives_what_it_gave():
    table = {
        "when": ["01/04/2023 09:00", "2022-12-25", None],
        "town": ["t0", "t7", "t100"],
        "note": ["a lovely red box", "broken", None],
        "size": [1, 2, None],
        "site": ["north", "south", None],
    }
    found = wf.load(ENCODED).predict(pd.DataFrame(table))
    assert found == pytest.approx([7.3228, 2.3521, 7.5432], abs=1e-3)


@pytest.mark.parametrize("name", ["encoders.0.effects", "encoders.1.idf"])
def test_a_damaged_encoding_is_refused(name, tmp_path):
    kind, arrays, details = container.read(ENCODED)
    container.write(tmp_path / "m", kind, arrays | {name: arrays[name][1:]}, details)
    with pytest.raises(ValueError, match=r"damaged.*do not match"):
        wf.load(tmp_path / "m")
