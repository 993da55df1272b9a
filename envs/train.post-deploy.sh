#!/usr/bin/env bash
# Snakemake runs this in the new environment. Its Python will then find the rollmill that started the run.
set -euo pipefail
echo 'import os, sys; sys.path.extend(filter(None, os.environ.get("ROLLMILL_PATH", "").split(os.pathsep)))' \
  > "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/lent-rollmill.pth"
