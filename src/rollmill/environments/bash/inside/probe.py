"""Describes the interpreter that runs it, as JSON."""

# Importing pathlib would slow every start.
# ruff: noqa: PTH118, PTH120, PTH208

import contextlib
import json
import os
import site
import sys

if __name__ == "__main__":
    sites = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    library = os.path.dirname(os.__file__)
    names = list(sys.builtin_module_names)
    for folder in (library, os.path.join(library, "lib-dynload"), *sites):
        with contextlib.suppress(OSError):
            names += os.listdir(folder)
    description = {
        "executable": sys.executable,
        "version": sys.version_info[:3],
        "prefixes": [sys.base_prefix, sys.prefix],
        "sites": [folder for folder in sys.path if folder in sites],
        "path": sys.path,
        "modules": sorted({name.partition(".")[0] for name in names}),
        "packages": sorted(name for name in names if name.endswith((".dist-info", ".egg-info"))),
    }
    print(json.dumps(description))
