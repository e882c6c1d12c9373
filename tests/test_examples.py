"""Each example runs as a script, and must reach a result that only a working method gives."""

import re
import runpy
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

import warpfit as wf

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Run an example in an empty folder, and return its variables."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / f"{name}.py"))

    return run


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_has_a_test_and_uses_only_public_names(path):
    code = path.read_text()
    assert f"test_{path.stem}" in globals()
    assert re.findall(r".*import.*warpfit.*|from warpfit.*", code) == ["import warpfit as wf"]
    for name, member in re.findall(r"\bwf\.(\w+)\.?(\w*)", code):
        assert name in wf.__all__
        assert not member or member in getattr(wf, name).__all__


def test_amino_acids(run, data):
    names = run("amino_acids", data / "tensors/amino_acids.npz")
    assert sorted(names["peaks"]) == pytest.approx([286, 305, 358], abs=2)


def test_bike_trips(run, data):
    names = run("bike_trips", data / "tensors/bike_trips.npz")
    assert names["model"].rel_error < 0.5652
    assert names["amounts"].sum(axis=1).idxmax() == "oslo"


def test_rare_events(run):
    found = run("rare_events")["found"]
    assert found["Poisson"].min() > 0.9
    assert found["least squares"].min() < 0.5


def test_kalman(run):
    names = run("kalman", 3000, 20)
    assert names["errors"]["warpfit"] == pytest.approx(names["errors"]["PyTorch"], rel=1e-4)
    assert names["errors"]["warpfit"] == pytest.approx(names["expected"], rel=0.05)
    assert names["errors"]["warpfit"] < 0.5 * names["sensor_error"]


def test_stiffness(run):
    names = run("stiffness", 5000)
    ours, theirs, edges = (names[name].cpu() for name in ("ours", "theirs", "edges"))
    assert (ours - theirs).abs().max() < 1e-10
    # A stretch of 1 along x stores (λ + 2μ) V / 2.
    displacements = ours.new_zeros(len(ours), 4, 3)
    displacements[:, 1:, 0] = edges[:, :, 0]
    u = displacements.view(-1, 12, 1)
    assert ((u.mT @ ours @ u).flatten() / (edges.det() / 6) - 283).abs().max() < 1e-9


def test_multigrid(run):
    names = run("multigrid", 15)
    # The known Galerkin coarsening of the five-point Laplacian.
    middle = names["coarse"].to_dense()[24].view(7, 7)[2:5, 2:5].cpu().numpy()
    stencil = np.array([[-1, -2, -1], [-2, 12, -2], [-1, -2, -1]]) / 16
    np.testing.assert_allclose(middle, names["conductivity"] * stencil)


def test_triangles(run, data):
    assert run("triangles", data / "sparse/ego-Facebook.npz")["triangles"] == 1_612_010


def test_match_names(run):
    names = ["Northern Lights Bakery", "Nothern Lights Bakery", "Harbour Tools", "", "Café Zürich"]
    Path("names.txt").write_text("\n".join([*names, "Harbour Tools Ltd"]), encoding="utf-8")
    assert {*run("match_names", "names.txt")["pairs"]} == {
        ("Harbour Tools", "Harbour Tools Ltd"),
        ("Northern Lights Bakery", "Nothern Lights Bakery"),
    }


def test_indian_pines(run):
    by_rank, by_error = run("indian_pines")["models"]
    assert by_rank.rel_error < 0.0571
    assert 0.029 < by_error.rel_error <= 0.03  # the ranks are no larger than the error needs
    assert Path("indian_pines.png").exists()


def test_face_parts(run, data):
    names = run("face_parts", data / "images/cbcl_faces.npz")
    assert names["rel_error"] < 0.083
    parts = names["model"].components_
    assert (parts < 0.1 * parts.max(1, keepdims=True)).mean() > 0.7  # each covers little of a face
    assert Path("face_parts.png").exists()


def test_face_recognition(run, data):
    faces = np.load(data / "images/orl_faces.npz")
    np.savez("few.npz", x=faces["x"][:80, ::4, ::4], y=faces["y"][:80])  # eight people
    scores = run("face_recognition", "few.npz", 1)["scores"]
    assert min(score.mean() for score in scores.values()) > 0.9


def test_gene_programmes(run, data):
    markers = run("gene_programmes", data / "genes/pbmc68k_reduced.npz")["markers"]
    # Known markers of B, natural killer and T cells lead three different programmes.
    homes = {k for gene in ("MS4A1", "NKG7", "CD3D") for k in range(6) if gene in markers[k]}
    assert len(homes) == 3


def test_interferon(run, data):
    names = run("interferon", data / "genes/kang_ifnb_counts.npz")
    assert {"ISG15", "IFIT1", "CXCL10"} <= {*names["result"].top_genes(10)[names["response"]]}


def some_digits(data, count):
    """A file of `count` training digits and 1,000 test digits. float32 halves the work."""
    stored = np.load(data / "images/mnist.npz")
    few = {name: stored[name][: count if name.endswith("train") else 1000] for name in stored}
    np.savez("few.npz", **few | {name: few[name].astype("f4") for name in ("x_train", "x_test")})
    return "few.npz"


def test_mnist(run, data):
    names = run("mnist", some_digits(data, 3000), 3)
    assert min(names["accuracies"].values()) > 0.84
    occluded, restored = names["errors"]
    assert restored < occluded
    assert Path("mnist.png").exists()


def test_mnist_forward_only(run, data):
    names = run("mnist_forward_only", some_digits(data, 25_000), 1, 16)
    assert names["ratio"] > 2.92
    assert names["accuracy"] > 0.8


def download(model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(model, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def test_compress_resnet(run):
    download("timm/resnet18.a1_in1k")
    names = run("compress_resnet", 2)
    assert 2 <= names["sizes"][0] / names["sizes"][1] < 2.02
    # So few crops give 0.45 to 0.85, by their seed. Compressing with no data gives 2.55.
    assert names["after"] < names["before"] < 1.2


def test_compress_gpt2(run):
    download("distilbert/distilgpt2")
    Path("text.txt").write_text(" ".join(" ".join(topics.values()).split()), "utf-8")
    found = run("compress_gpt2", "text.txt", 1.25, 256)["perplexities"]
    assert found["restored"] == found["compressed"] < 1.6 * found["original"]


def test_two_spirals(run):
    # Of 130 points. A network that has not found the spirals gets a quarter or more wrong.
    # The last few depend on how the CPU rounds.
    assert max(run("two_spirals", 7000, 2)["mistakes"].values()) <= 13
    assert Path("two_spirals.png").exists()


def test_satellite(run, data):
    names = run("satellite", data / "tables/satellite.csv")
    assert min(names["accuracies"].values()) > 0.88
    assert names["adjusted_rand_score"](names["y"], names["clusters"]) > 0.5
    assert names["som"].topographic_error(names["x"]) < 0.08
    assert Path("satellite.png").exists()


def test_tcell_modules(run, data):
    modules = run("tcell_modules", data / "genes/tcell_activation.npz")["modules"]
    # Known genes of the early response lead one module.
    assert any(
        {"CD69", "EGR1", "JUNB"} <= {*module.gene} for _, module in modules.groupby("component")
    )


def test_horse_colic(run, data):
    names = run("horse_colic", data / "tables/horse_colic.csv")
    assert min(names["accuracies"].values()) > 0.8  # the larger class has 0.63
    assert names["search"].results_["f_score"].max() > 0.8
