"""Tensor and matrix learning on its own GPU kernels. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "DBN",
    "NMF",
    "RBM",
    "SOM",
    "SVC",
    "CPModel",
    "DenoisingAutoencoder",
    "KMeans",
    "MBPClassifier",
    "MBPRegressor",
    "MBPSearch",
    "MLPClassifier",
    "MLPRegressor",
    "RBFClassifier",
    "RBFRegressor",
    "SemiSupervisedNMF",
    "SpGEMMPlan",
    "TuckerModel",
    "batched_gemm",
    "consensus_nmf",
    "cp",
    "gemm_strided_batched",
    "gemv",
    "gene_modules",
    "ger",
    "khatri_rao",
    "load",
    "mttkrp",
    "nn",
    "plot",
    "read",
    "save",
    "select_rank",
    "spgemm",
    "ttm",
    "tucker",
]

if TYPE_CHECKING:
    from warpfit import nn, plot
    from warpfit.analysis.consensus import consensus_nmf
    from warpfit.analysis.genes import gene_modules
    from warpfit.analysis.rank import select_rank
    from warpfit.decomposition.cp import cp
    from warpfit.decomposition.cp_model import CPModel
    from warpfit.decomposition.tucker import tucker
    from warpfit.decomposition.tucker_model import TuckerModel
    from warpfit.estimators.autoencoder import DenoisingAutoencoder
    from warpfit.estimators.kmeans import KMeans
    from warpfit.estimators.mbp import MBPClassifier, MBPRegressor
    from warpfit.estimators.mbp_search import MBPSearch
    from warpfit.estimators.mlp import MLPClassifier, MLPRegressor
    from warpfit.estimators.nmf import NMF
    from warpfit.estimators.rbf import RBFClassifier, RBFRegressor
    from warpfit.estimators.rbm import DBN, RBM
    from warpfit.estimators.semi_supervised import SemiSupervisedNMF
    from warpfit.estimators.som import SOM
    from warpfit.estimators.svc import SVC
    from warpfit.io.arrays import read
    from warpfit.io.models import load, save
    from warpfit.kernels.blas import gemm_strided_batched
    from warpfit.kernels.gemm import batched_gemm
    from warpfit.kernels.sparse import SpGEMMPlan, spgemm
    from warpfit.kernels.tensor import khatri_rao, mttkrp, ttm
    from warpfit.kernels.vector import gemv, ger

# Names load on first use, so that `warpfit --help` does not wait for PyTorch.
_HOMES = {
    "CPModel": "decomposition.cp_model",
    "DBN": "estimators.rbm",
    "DenoisingAutoencoder": "estimators.autoencoder",
    "KMeans": "estimators.kmeans",
    "MBPClassifier": "estimators.mbp",
    "MBPRegressor": "estimators.mbp",
    "MBPSearch": "estimators.mbp_search",
    "MLPClassifier": "estimators.mlp",
    "MLPRegressor": "estimators.mlp",
    "NMF": "estimators.nmf",
    "RBFClassifier": "estimators.rbf",
    "RBFRegressor": "estimators.rbf",
    "RBM": "estimators.rbm",
    "SOM": "estimators.som",
    "SVC": "estimators.svc",
    "SemiSupervisedNMF": "estimators.semi_supervised",
    "SpGEMMPlan": "kernels.sparse",
    "TuckerModel": "decomposition.tucker_model",
    "batched_gemm": "kernels.gemm",
    "consensus_nmf": "analysis.consensus",
    "cp": "decomposition.cp",
    "gemm_strided_batched": "kernels.blas",
    "gemv": "kernels.vector",
    "gene_modules": "analysis.genes",
    "ger": "kernels.vector",
    "khatri_rao": "kernels.tensor",
    "load": "io.models",
    "mttkrp": "kernels.tensor",
    "read": "io.arrays",
    "save": "io.models",
    "select_rank": "analysis.rank",
    "spgemm": "kernels.sparse",
    "ttm": "kernels.tensor",
    "tucker": "decomposition.tucker",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'warpfit' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"warpfit.{name}")
    globals()[name] = getattr(import_module(f"warpfit.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
