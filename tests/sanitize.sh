#!/usr/bin/env bash
# Run the kernel tests under compute-sanitizer. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# Without PyTorch's cache each tensor is an allocation of its own, so overruns are seen.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
for tool in ${TOOLS:-memcheck racecheck}; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name-exclude kns=native \
    "${PYTHON:-.venv/bin/python}" -m pytest -q -m gpu -k "not 2_to_the_31 and not cupy" \
    tests/test_{ops,als_update,batched_gemm,gemv_and_ger}.py "$@"
done
