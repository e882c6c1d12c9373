"""The code in the README and the docs runs, and does what the pages say."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import warpfit as wf
from tests.helpers import distance

ROOT = Path(__file__).parents[1]
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in p.read_text("utf-8")
]


def modules_of(names):
    return sorted(
        sorted(int(g[1:]) for g in m.gene) for _, m in names["modules"].groupby("component")
    )


def accurate(names):
    return names["accuracy"] > 0.9


# What must hold after each page, from its variables.
CLAIMS = {
    "README": lambda n: n["model"].rel_error < 1e-10 and Path("factors.png").exists(),
    "compression": lambda n: (
        distance(n["smaller"](n["x"]), n["network"](n["x"])) < 0.05
        and n["restored"](n["x"]).equal(n["smaller"](n["x"]))
        and n["again"](n["x"]).equal(n["smaller"](n["x"]))
    ),
    "constraints": lambda n: n["chosen"].sum().tolist() == [8, 8],
    "counts": lambda n: wf.match(n["model"], n["planted"]).score > 0.98,
    "cp": lambda n: n["model"].rel_error < 1e-10,
    "data": lambda n: distance(n["imputed"], n["x"]) < 1e-6,
    "diagnostics": lambda n: n["table"]["outlier"].tolist() == [i == 4 for i in range(30)],
    "distances": accurate,
    "files": lambda n: n["model"].rel_error < 1e-6,
    "fluorescence": lambda n: (
        n["table"].query("outlier").index.tolist() == ["sample-17"]
        and n["halves"].congruence.min() > 0.95
        and sorted(n["model"].loadings("emission").idxmax()) == [305, 355, 430]
        and "peak at 355" in Path("report.html").read_text("utf-8")
    ),
    "genes": lambda n: modules_of(n) == [[*range(10)], [*range(10, 20)]],
    "large": lambda n: n["model"].rel_error < 1e-6 and Path("fit.checkpoint").exists(),
    "layers": lambda n: distance(n["converted"](n["x"]), n["trained"](n["x"])) < 1e-4,
    "linalg": lambda names: (
        abs(names["normals"][:, 2]).min() > 0.99 and names["failed"].nonzero()[0].tolist() == [7]
    ),
    "matrices": lambda n: distance(n["k"], n["b"].mT @ n["d"] @ n["b"]) < 1e-12,
    "mbp": accurate,
    "nes": accurate,
    "networks": accurate,
    "nmf": lambda n: n["result"].stability.min() > 0.9,
    "parafac2": lambda n: (
        wf.match(n["model"], [n["amounts"], np.eye(2), n["spectra"]], modes=[0, 2]).score > 0.999
    ),
    "pretraining": lambda n: np.std(n["restored"] - n["x"]) < 0.7 * np.std(n["masked"] - n["x"]),
    "products": lambda n: distance(n["fused"], n["plain"]) < 1e-12,
    "programs": lambda n: (
        sorted(
            {int(g[1:]) // 20 for g in genes}.pop() for _, genes in n["result"].top_genes().items()
        )
        == [0, 1, 2, 3]
        and "4 gene programmes" in Path("report.html").read_text("utf-8")
        and "3 gene programmes" in Path("three.html").read_text("utf-8")
    ),
    "rank": lambda n: n["choice"].rank == 3 and n["hull"].rank == (3, 3, 3),
    "sparse": lambda n: abs(n["c"] - 6 * n["a"] @ n["b"]).max() < 1e-12,
    "switching": accurate,
    "tucker": lambda n: n["model"].rel_error <= 0.03,
    "tutorial": lambda n: (
        modules_of(n) == np.arange(45).reshape(3, 15).tolist()
        and "Rank 3 " in Path("report.html").read_text("utf-8")
        and len(Path("predictions.csv").read_text().split()) == 179
    ),
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs(page, warpfit):
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(code, names)
        elif language == "sh" and page.stem in ("tutorial", "programs", "fluorescence"):
            for line in code.replace("\\\n", "").splitlines():
                assert warpfit(*shlex.split(line)[1:])[::2] == (0, "")
    assert CLAIMS[page.stem](names)


def test_the_commands_of_the_readme_parse(warpfit):
    for line in re.findall(
        r"(?m)^warpfit ((?!demo|info|check).*)$", (ROOT / "README.md").read_text("utf-8")
    ):
        status, _, err = warpfit(*shlex.split(line))
        assert (status, "No such file" in err) == (1, True)


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / (link or page.name)
            assert target.exists(), (page.name, link)
            # The reference's anchors exist only in the site, and `make docs` checks them.
            if anchor and not anchor.startswith("warpfit."):
                titles = re.findall(r"(?m)^#+ (.*)$", target.read_text("utf-8"))
                slugs = [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, (page.name, link, anchor)
