"""Images built from this machine's own programs, and a real registry on loopback."""

import functools
import hashlib
import io
import json
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.waiting import wait_until

_MISSING = [
    each for each in ("bwrap", "skopeo", "umoci", "docker-registry", "busybox") if not shutil.which(each)
]
needs_images = pytest.mark.skipif(bool(_MISSING), reason=f"not installed: {', '.join(_MISSING)}")

CONDA = "opt/miniconda3/envs/testbed"
LIBRARY = "lib/python{}.{}".format(*sys.version_info)
_OCI = "application/vnd.oci.image"
_UNUSED = re.compile(
    r"/(test|\w+-packages|.*opt-\d\.pyc|idlelib|tkinter|ensurepip|lib2to3|config-[^/]*|lexers/(?!_|py|diff|spec)\w+\.py)$"
)
_PYTEST = ("pytest", "_pytest", "pluggy*", "iniconfig", "packaging", "pygments", "py.py")


def entry(kind=tarfile.REGTYPE, mode=0o755, to=""):
    """Of a layer: anything but a plain text."""
    return kind, mode, to


def link(to):
    return entry(tarfile.SYMTYPE, to=str(to))


def layer(files):
    """From each path to a text, an `entry`, or a file or folder of this machine."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", dereference=True) as archive:
        for name, content in files.items():
            if isinstance(content, Path):
                archive.add(content, name, filter=lambda each: None if _UNUSED.search(each.name) else each)
                continue
            info, data = tarfile.TarInfo(name), b""
            if isinstance(content, tuple):
                info.type, info.mode, info.linkname = content
            else:
                data = content if isinstance(content, bytes) else content.encode()
                info.size, info.mode = len(data), 0o755 if data.startswith(b"#!") else 0o644
            archive.addfile(info, io.BytesIO(data))
    return packed.getvalue()


@functools.cache
def busybox():
    names = subprocess.run(["busybox", "--list"], capture_output=True, text=True).stdout.split()
    return layer({f"bin/{name}": link("busybox") for name in names} | _program("bin/busybox", "busybox"))


@functools.cache
def python(prefix=CONDA):
    """With pytest, bash and git."""
    library, packages = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    files = {f"{prefix}/{LIBRARY}": library}
    files |= {
        f"{prefix}/{LIBRARY}/site-packages/{p.name}": p for name in _PYTEST for p in packages.glob(name)
    }
    files |= _program(f"{prefix}/bin/python", sys.executable, *library.glob("lib-dynload/_ssl*"))
    return layer(files | _program("usr/bin/bash", "bash") | _program("usr/bin/git", "git"))


def _program(place, name, *others):
    program = Path(shutil.which(name))
    listed = subprocess.run(["ldd", program, *others], capture_output=True, text=True).stdout
    libraries = {f"usr/lib/{name}": Path(path) for name, path in re.findall(r"(\S+) => (/\S+)", listed)}
    loaders = {path[1:]: Path(path) for path in re.findall(r"^\s(/\S+)", listed, re.M)}
    return {place: program} | libraries | loaders


def build(folder, *layers, env=(), workdir=""):
    """Writes an OCI layout, and returns skopeo's name for it."""
    (blobs := folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)

    def stored(kind, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (blobs / (name := hashlib.sha256(data).hexdigest())).write_bytes(data)
        return {"mediaType": f"{_OCI}.{kind}", "digest": f"sha256:{name}", "size": len(data)}

    listed = [stored("layer.v1.tar", each if isinstance(each, bytes) else layer(each)) for each in layers]
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Env": list(env), "WorkingDir": workdir},
        "rootfs": {"type": "layers", "diff_ids": [each["digest"] for each in listed]},
    }
    manifest = {"schemaVersion": 2, "config": stored("config.v1+json", config), "layers": listed}
    tagged = stored("manifest.v1+json", manifest) | {
        "annotations": {"org.opencontainers.image.ref.name": "v1"}
    }
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [tagged]}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{folder}:v1"


class Registry:
    def __init__(self, address, home):
        self.address = address
        # Skopeo then takes this registry for Docker Hub. The proxy keeps it here should that fail.
        self.variables = {
            "HOME": str(home),
            "HTTPS_PROXY": f"http://{address}",
            "https_proxy": f"http://{address}",
        }
        (settings := home / ".config/containers/registries.conf").parent.mkdir(parents=True)
        settings.write_text(f'[[registry]]\nprefix = "docker.io"\nlocation = "{address}"\ninsecure = true\n')

    def push(self, image, name, *options):
        copy(image, f"docker://{self.address}/{name}", "--dest-tls-verify=false", *options)
        return f"{self.address}/{name}"


def copy(source, destination, *options):
    subprocess.run(["skopeo", "copy", "--quiet", *options, source, destination], check=True)


@contextmanager
def running_registry(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    storage = {"filesystem": {"rootdirectory": str(folder / "storage")}}
    settings = {"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}}
    (folder / "registry.yaml").write_text(json.dumps(settings))

    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = ["docker-registry", "serve", folder / "registry.yaml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(answers)
            yield Registry(f"127.0.0.1:{port}", folder / "home")
        finally:
            server.kill()


def as_a_user(command, own, *read):
    """Under root, runs it as nobody, who gets the folder `own` and may reach this Python and `read`."""
    if os.geteuid():
        return command
    subprocess.run(["chown", "-hR", "65534:65534", own], check=True)
    needed = [Path(each).resolve() for each in (sys.base_prefix, sys.prefix, own, *read)]
    closed = {above for each in needed for above in each.parents if not above.stat().st_mode & 0o001}
    words = ["bwrap", "--dev-bind", "/", "/"]
    for folder in sorted(closed):
        words += ["--tmpfs", folder]
    for path in sorted(each for each in needed if not closed.isdisjoint(each.parents)):
        words += ["--dir", path.parent, "--bind", path, path]
    return [*words, "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *command]
