"""Made-up counts of 150 cells. Of 80 genes, the first 36 are three programmes of 12."""

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

_RNG = np.random.RandomState(0)  # whose numbers NumPy never changes
SHARES = _RNG.dirichlet([0.4, 0.3, 0.2], 150)
_RATES = _RNG.uniform(0.2, 3, 80) + 25 * (np.arange(80) // 12 == np.arange(3)[:, None])
COUNTS = _RNG.poisson(_RNG.uniform(0.7, 1.4, (150, 1)) * SHARES @ _RATES)
TABLE = pd.DataFrame(COUNTS).rename(index="C{}".format, columns="G{}".format)


def adata():
    obs = pd.DataFrame({"type": pd.Categorical.from_codes(SHARES.argmax(1), [*"BMT"])}, TABLE.index)
    return AnnData(sp.csr_matrix(COUNTS, dtype=np.float32), obs, pd.DataFrame(index=TABLE.columns))
