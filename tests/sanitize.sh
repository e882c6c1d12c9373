#!/usr/bin/env bash
# Run the kernel tests under compute-sanitizer. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# Without PyTorch's cache each tensor is an allocation of its own, so overruns are seen.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
# API errors are left out: cuda.bindings probes for functions that a driver may lack.
for tool in ${TOOLS:-memcheck racecheck}; do
  chosen="not 2_to_the_31 and not cupy and not in_a_graph and not several_threads" # the last hangs under this tool
  if [ "$tool" = racecheck ]; then # these take it many minutes, and smaller tests share their paths
    chosen+=" and not edges_of_the_bins and not many_windows and not dense_products"
  fi
  compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
    --kernel-name-exclude kns=native "${PYTHON:-.venv/bin/python}" \
    -m pytest -q -m gpu -k "$chosen" \
    tests/ops/test_{ops,als_update,spgemm_kernels,solver_ops,nmf_ops,layer_ops,mbp_ops,perturb_ops}.py \
    tests/ops/test_{kron_matmul,distance_ops,folds,by_rows,model_ops}.py \
    tests/linalg/test_{accuracy,arrays,failures}.py \
    tests/products/test_{batched_gemm,gemv_and_ger}.py \
    tests/products/sparse/test_{product,selection,types,gradients,blocks}.py "$@"
done
