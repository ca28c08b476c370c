#!/usr/bin/env bash
# Install into .venv and train the default recipe. Arguments go to jaxtrain.main.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh

extras=""
# The newest CUDA that the driver supports, since PyTorch's wheels bring its libraries too.
if drivers=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2> /dev/null); then
  if [[ ${drivers%%.*} -ge 580 ]]; then extras="cuda13"; else extras="cuda12"; fi
fi
use_environment .venv "$extras"
exec python -m jaxtrain.main --config=configs/topomoe.py "$@"
