#!/usr/bin/env bash
# Installs the libraries that the benchmarks compare with, and those that measure and draw,
# into the active environment.
set -euo pipefail

python -m pip install torch pytorch-crf entmax qjax numba pyagrum pygms pytoulbar2 quimb ldpc vowpalwabbit scikit-learn scikit-image matplotlib memray
# PGMax pins versions of JAX that are long gone, and runs well on the current one.
python -m pip install --no-deps pgmax
