"""From what a row says of its image to a name that skopeo takes."""

import os
import re
from pathlib import Path

from rollmill.tasks.rows import Row

REGISTRY = "docker://"
_ON_DISK = ("oci", "oci-archive", "docker-archive", "dir", "sif")
_ELSEWHERE = (REGISTRY, "docker-daemon:", "containers-storage:", "ostree:", "tarball:")
_SWE_BENCH_ID = re.compile(r"[\w.-]+__[\w.-]+-\d+")  # owner__name-pull_request
_SWE_SMITH_ID = re.compile(r"(.+__.+\.[0-9a-f]{8})\..+")  # owner__name.commit.kind_of_bug


def named_image(row: Row) -> str | None:
    """With its transport, and any path made absolute."""
    if not (name := row.name("image")):
        return None
    transport, _, rest = name.partition(":")
    if transport not in _ON_DISK or not rest:
        return _in_full(name)
    path, colon, tag = rest.partition(":")
    places = row.places(path)
    return f"{transport}:{os.path.realpath(next(filter(os.path.exists, places), places[0]))}{colon}{tag}"


def published_image(row: Row) -> str | None:
    """Where SWE-bench and SWE-smith keep a row's image. Docker Hub has `_1776_` in place of `__`."""
    instance = row.name("instance_id") or ""
    if given := row.name("image_name", "docker_image"):
        if not re.match(r"([\w-]+/)?swesmith\.", given):
            return _in_full(given)
        name = given if "/" in given else f"jyangballin/{given}"  # the first release names no owner
    elif bug := _SWE_SMITH_ID.fullmatch(instance):
        name = f"swebench/swesmith.x86_64.{bug[1]}"
    elif _SWE_BENCH_ID.fullmatch(instance):
        name = f"swebench/sweb.eval.x86_64.{instance}"
    else:
        return None
    return f"{REGISTRY}docker.io/{name.lower().replace('__', '_1776_')}"


def is_swe_smith(row: Row) -> bool:
    instance = row.name("instance_id")
    by_name = (row.name("repo") or "").startswith("swesmith/") or "swesmith" in (row.name("image_name") or "")
    return bool(instance and (by_name or _SWE_SMITH_ID.fullmatch(instance)))


def image_files(name: str) -> list[Path]:
    """Those that change when an image on disk is built again."""
    transport, _, rest = name.partition(":")
    path = Path(rest.partition(":")[0])
    return [path, path / "index.json", path / "manifest.json"] if transport in _ON_DISK else []


def _in_full(name: str) -> str:
    name = name if name.startswith(_ELSEWHERE) else REGISTRY + name
    return re.sub(
        r":[\w.-]+(?=@sha256:)", "", name
    )  # Docker takes a tag beside a digest, and skopeo does not
