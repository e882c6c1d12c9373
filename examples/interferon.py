"""Find the response to interferon-beta in raw counts of blood cells (Kang et al., 2017).

python examples/interferon.py kang_ifnb_counts.npz   # sparse cells x genes, genes and stimulated
"""

import sys

import anndata
import numpy as np
import scipy.sparse

import warpfit as wf

stored = np.load(sys.argv[1])
adata = anndata.AnnData(scipy.sparse.load_npz(sys.argv[1]))
adata.var_names = stored["genes"]
adata.obs["condition"] = np.where(stored["stimulated"], "interferon", "control")

result = wf.gene_programs(adata, range(6, 9), n_init=20, random_state=0)
print(result.table, result.reason, result.top_genes(6).T, sep="\n\n")

means = result.usages.groupby(adata.obs["condition"]).mean()
response = (means.loc["interferon"] - means.loc["control"]).idxmax()
print(f"\n{response} rises the most with interferon")
wf.plot.usages(result, adata.obs["condition"]).savefig("interferon.png", dpi=110)
