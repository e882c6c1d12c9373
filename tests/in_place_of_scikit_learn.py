"""A pytest plugin that changes the import for scikit-learn's own tests."""

import inspect
import re

import pytest
import sklearn.cluster
import sklearn.neural_network
import sklearn.svm

import warpfit as wf
from warpfit.data.inputs import samples

SWAPPED = {
    sklearn.cluster: ["KMeans"],
    sklearn.svm: ["SVC", "SVR"],
    sklearn.neural_network: ["MLPClassifier", "MLPRegressor"],
}
for module, names in SWAPPED.items():
    for name in names:
        setattr(module, name, getattr(wf, name))
samples._CELLS_AN_ENTRY = 0  # their sparse matrices are so full that we would make them dense
_OURS = re.compile(rf"\b({'|'.join(name for names in SWAPPED.values() for name in names)})\b")
_THEIRS = re.compile(r"MiniBatch|Linear|Nu|OneClass")


@pytest.fixture(autouse=True)
def _any_wording(monkeypatch):
    """An error or a warning must be of the same class, but our messages are our own."""
    raises, warns = pytest.raises, pytest.warns
    monkeypatch.setattr(pytest, "raises", lambda kind, match=None: raises(kind))
    monkeypatch.setattr(pytest, "warns", lambda kind, match=None: warns(kind))


def pytest_collection_modifyitems(items):
    """Only those that name one of the classes, and that are not a case for another class."""
    items[:] = [
        item
        for item in items
        if _OURS.search(inspect.getsource(item.function))
        and not _THEIRS.search(item.name.partition("[")[2])
    ]
