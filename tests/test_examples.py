import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


def test_stiffness(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["stiffness.py", "5000"])
    names = runpy.run_path(str(ROOT / "examples/stiffness.py"))
    ours, theirs, edges = (names[name].cpu() for name in ("ours", "theirs", "edges"))
    assert (ours - theirs).abs().max() < 1e-10
    # A stretch of 1 along x stores (λ + 2μ) V / 2.
    displacements = ours.new_zeros(len(ours), 4, 3)
    displacements[:, 1:, 0] = edges[:, :, 0]
    u = displacements.view(-1, 12, 1)
    assert ((u.mT @ ours @ u).flatten() / (edges.det() / 6) - 283).abs().max() < 1e-9


def test_multigrid(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["multigrid.py", "15"])
    names = runpy.run_path(str(ROOT / "examples/multigrid.py"))
    # The known Galerkin coarsening of the five-point Laplacian.
    middle = names["coarse"].to_dense()[24].view(7, 7)[2:5, 2:5].cpu().numpy()
    stencil = np.array([[-1, -2, -1], [-2, 12, -2], [-1, -2, -1]]) / 16
    np.testing.assert_allclose(middle, names["conductivity"] * stencil)


def test_triangles(monkeypatch, data):
    monkeypatch.setattr(sys, "argv", ["triangles.py", str(data / "sparse/ego-Facebook.npz")])
    assert runpy.run_path(str(ROOT / "examples/triangles.py"))["triangles"] == 1_612_010


def test_indian_pines(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    by_rank, by_error = runpy.run_path(str(ROOT / "examples/indian_pines.py"))["models"]
    assert (by_rank.rel_error < 0.0571, by_error.rel_error <= 0.03) == (True, True)
    assert (tmp_path / "indian_pines.png").exists()


def test_face_parts(monkeypatch, tmp_path, data):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["face_parts.py", str(data / "images/cbcl_faces.npz")])
    assert runpy.run_path(str(ROOT / "examples/face_parts.py"))["rel_error"] < 0.083
    assert (tmp_path / "face_parts.png").exists()


def test_face_recognition(monkeypatch, tmp_path, data):
    faces = np.load(data / "images/orl_faces.npz")
    np.savez(path := tmp_path / "few.npz", x=faces["x"][:80, ::4, ::4], y=faces["y"][:80])
    monkeypatch.setattr(sys, "argv", ["face_recognition.py", str(path), "1"])
    scores = runpy.run_path(str(ROOT / "examples/face_recognition.py"))["scores"]
    assert min(score.mean() for score in scores.values()) > 0.85


def test_gene_programmes(monkeypatch, data):
    path = data / "genes/pbmc68k_reduced.npz"
    monkeypatch.setattr(sys, "argv", ["gene_programmes.py", str(path)])
    markers = runpy.run_path(str(ROOT / "examples/gene_programmes.py"))["markers"]
    # Known markers of B, natural killer and T cells lead three different programmes.
    homes = {k for gene in ("MS4A1", "NKG7", "CD3D") for k in range(6) if gene in markers[k]}
    assert len(homes) == 3


def test_mnist(monkeypatch, tmp_path, data):
    stored = np.load(data / "images/mnist.npz")
    np.savez(tmp_path / "few.npz", **{name: stored[name][:500] for name in stored})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["mnist.py", "few.npz", "3"])
    assert min(runpy.run_path(str(ROOT / "examples/mnist.py"))["accuracies"].values()) > 0.4
    assert (tmp_path / "mnist.png").exists()


def test_mnist_by_forward_passes(monkeypatch, tmp_path, data):
    stored = np.load(data / "images/mnist.npz")
    np.savez(path := tmp_path / "few.npz", **{name: stored[name][:100] for name in stored})
    monkeypatch.setattr(sys, "argv", ["mnist_forward_only.py", str(path), "20"])
    names = runpy.run_path(str(ROOT / "examples/mnist_forward_only.py"))
    assert (names["ratio"] > 2.92, names["accuracy"] > 0.4) == (True, True)


def test_compress_resnet(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    monkeypatch.setattr(sys, "argv", ["compress_resnet.py", "8"])
    names = runpy.run_path(str(ROOT / "examples/compress_resnet.py"))
    assert 2 <= names["sizes"][0] / names["sizes"][1] < 2.01
    assert names["after"] < 0.8 * names["before"]


def test_two_spirals(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["two_spirals.py", "500"])
    assert runpy.run_path(str(ROOT / "examples/two_spirals.py"))["mistakes"]["MBP"] < 97
    assert (tmp_path / "two_spirals.png").exists()


def test_satellite(monkeypatch, tmp_path, data):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["satellite.py", str(data / "tables/satellite.csv")])
    assert min(runpy.run_path(str(ROOT / "examples/satellite.py"))["accuracies"].values()) > 0.88
    assert (tmp_path / "satellite.png").exists()


def test_tcell_modules(monkeypatch, tmp_path, data):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tcell_modules.py", str(data / "genes/tcell_activation.npz")])
    modules = runpy.run_path(str(ROOT / "examples/tcell_modules.py"))["modules"]
    # Known genes of the early response lead one module.
    assert any(
        {"CD69", "EGR1", "JUNB"} <= {*module.gene} for _, module in modules.groupby("component")
    )


def test_horse_colic(monkeypatch, data):
    monkeypatch.setattr(sys, "argv", ["horse_colic.py", str(data / "tables/horse_colic.csv")])
    assert min(runpy.run_path(str(ROOT / "examples/horse_colic.py"))["accuracies"].values()) > 0.78
