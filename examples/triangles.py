"""Count the triangles of a graph, such as SNAP's ego-Facebook, which has 1,612,010.

python examples/triangles.py GRAPH      # an adjacency matrix in a .mtx, .mtx.gz or .npz file
"""

import sys

import scipy.sparse as sp

import warpfit as wf

if len(sys.argv) != 2:
    sys.exit(__doc__)

# Leave out weights, directions and loops, and point each edge at its lower-numbered end.
linked = sp.csr_array(wf.read(sys.argv[1])) != 0
if linked.shape[0] != linked.shape[1]:
    sys.exit(f"an adjacency matrix is square, but this is {linked.shape}")
edges = sp.tril(linked + linked.T, -1, "csr")

# Entry (i, j) of the square counts the paths i → k → j. An edge i → j makes each a triangle, so
# the mask keeps only those entries.
triangles = wf.spgemm(edges, edges, mask=edges, dtype="int64", device="auto").sum()
print(f"{edges.shape[0]:,} nodes, {edges.nnz:,} edges, {triangles:,} triangles")
