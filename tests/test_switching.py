"""scikit-learn's own tests, on our classes, fail just where docs/switching.md says they differ."""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import sklearn

ROOT = Path(__file__).parents[1]
MODULES = (
    *("cluster.tests.test_k_means", "svm.tests.test_svm", "svm.tests.test_sparse"),
    "neural_network.tests.test_mlp",
)


def test_only_the_listed_differences_fail(tmp_path):
    run = subprocess.run(
        [
            *(sys.executable, "-m", "pytest", "-p", "tests.in_place_of_scikit_learn"),
            *("-c", os.devnull, "--rootdir", tmp_path, "--tb=line", "--junitxml", "report.xml"),
            *("--pyargs", *(f"sklearn.{module}" for module in MODULES)),
        ],
        cwd=tmp_path,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT), *map(os.path.abspath, sys.path)])},
        capture_output=True,
        text=True,
        check=False,
    )
    cases = ElementTree.parse(tmp_path / "report.xml").findall(".//testcase")
    failed = {
        case.get("name").partition("[")[0]
        for case in cases
        if case.find("failure") is not None or case.find("error") is not None
    }
    page = (ROOT / "docs/switching.md").read_text("utf-8")
    listed = {*re.findall(r"`(test_\w+)`", page)}
    assert sum(len(case) == 0 for case in cases) > 150, run.stdout
    if f"scikit-learn {sklearn.__version__.rpartition('.')[0]}'s" in page:
        assert failed == listed, run.stdout
    else:  # another release has other tests, and may word or rename these
        assert len(failed - listed) < 10, run.stdout
