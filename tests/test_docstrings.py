"""Every public name has a complete numpydoc docstring, whose example runs."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import warpfit as wf
from warpfit.analysis.consensus import Consensus
from warpfit.analysis.halves import SplitHalf
from warpfit.analysis.matching import Match
from warpfit.analysis.programs.result import GenePrograms
from warpfit.analysis.rank import RankChoice
from warpfit.estimators.table import TableModel

PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (wf, wf.constraints, wf.linalg, wf.nn, wf.plot)
    for name in module.__all__
    if callable(value := getattr(module, name))
} | {
    f"{cls.__module__}.{cls.__name__}": cls
    for cls in (Consensus, GenePrograms, Match, RankChoice, SplitHalf, TableModel)
}
# Users get these from functions, so their fields are described as attributes.
RESULTS = (
    wf.CPModel,
    wf.TuckerModel,
    wf.Parafac2Model,
    Consensus,
    GenePrograms,
    Match,
    RankChoice,
    SplitHalf,
    TableModel,
)
# PyTorch calls these, and documents them.
HOOKS = {"extra_repr"}


def own_methods(cls):
    """The public methods that warpfit defines, in `cls` or in a base class."""
    for name, method in inspect.getmembers(cls, inspect.isroutine):
        module = getattr(inspect.unwrap(method), "__module__", None) or ""
        if module.startswith("warpfit.") and not name.startswith("_") and name not in HOOKS:
            yield method.__qualname__, method


METHODS = dict(pair for v in PUBLIC.values() if inspect.isclass(v) for pair in own_methods(v))


def section(value, title):
    _, *parts = re.split(r"(?m)^(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(value.__doc__ or ""))
    return dict(zip(parts[::2], parts[1::2], strict=True)).get(title, "")


def described(value, title):
    """The names in a section that have a description. One entry may have several: `a, b : int`."""
    entries = re.findall(r"(?m)^([*\w]+(?:, [*\w]+)*)(?: :.*)?\n +\S", section(value, title))
    return [name.lstrip("*") for entry in entries for name in entry.split(", ")]


@pytest.mark.parametrize("name", [*PUBLIC, *METHODS])
def test_the_parameters_are_those_of_the_signature(name):
    value = (PUBLIC | METHODS)[name]
    parameters = [p for p in inspect.signature(value).parameters if p != "self"]
    assert value.__doc__
    if value in RESULTS:
        fields = {p for p in parameters if not p.startswith("_")}
        assert not fields - {*described(value, "Attributes"), *described(value, "Parameters")}
    else:
        assert described(value, "Parameters") == parameters


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs_and_fitted_attributes_are_described(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value, report = PUBLIC[name], []
    assert ">>> " in section(value, "Examples")
    example = doctest.DocTestParser().get_doctest(value.__doc__, {}, name, None, 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(example, out=report.append, clear_globs=False).failed, "".join(report)

    if inspect.isclass(value):
        models = [model for model in example.globs.values() if type(model) is value]
        names = {
            *getattr(value, "_fitted_attributes", ()),
            *(n for model in models for n in vars(model)),
        }
        properties = dict(inspect.getmembers(value, inspect.isdatadescriptor))
        names |= {n for n in properties if any(hasattr(model, n) for model in models)}
        fitted = {n for n in names if n.endswith("_") and not n.startswith("_")}
        assert not fitted - set(described(value, "Attributes"))


def test_the_reference_has_each_public_name_once():
    pages = Path(__file__).parents[1].glob("docs/reference/*.md")
    listed = [n for page in pages for n in re.findall(r"(?m)^::: (.*)", page.read_text("utf-8"))]
    assert sorted(listed) == sorted(PUBLIC)
