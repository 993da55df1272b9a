"""The copy of a user's environment in the results, with which the reward works wherever they go."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import msgspec

from rollmill.core.errors import InputError
from rollmill.core.progress import say
from rollmill.environments.loader import Definition, Environments
from rollmill.environments.user_code import PICKLED, LoadedCode, absolute, is_library
from rollmill.store.atomic import write_json, writing_in
from rollmill.store.layout import Layout
from rollmill.store.secrets import holds_credential


class CodeCopy(msgspec.Struct):
    """Its files keep their places below `base`, from which all the other paths start."""

    code: str  # the digest in its tasks' definition
    base: str
    results: str
    folder: str
    place: str
    roots: list[str]
    files: dict[str, str]  # with their digests


def copy_code(environments: Environments, output: Path, names: Iterable[str]) -> None:
    folder = absolute(Layout(output).environment_code)
    codes = {name: environments[name].setup.code for name in environments.defined.keys() & names}
    if any(path.is_relative_to(folder) for code in codes.values() if code for path in code.sources):
        return  # the run uses the copy itself
    for record in folder.glob("*.json"):  # an earlier copy may hold what has since been removed
        shutil.rmtree(record.with_suffix(""), ignore_errors=True)
        record.unlink()
    for name, code in codes.items():
        if code and not code.place.startswith(PICKLED):
            _copy(code, absolute(output), folder / name)


def _copy(code: LoadedCode, output: Path, target: Path) -> None:
    if not (own := {path: source for path, source in code.sources.items() if not is_library(str(path))}):
        return
    folder, *others = code.roots
    roots = [root for root in others if any(path.is_relative_to(root) for path in own)]
    base = Path(os.path.commonpath([folder, *roots, *(path.parent for path in own)]))
    file, _, kind = code.place.rpartition(":")
    if file.endswith(".py"):
        file = os.path.relpath(absolute(folder / Path(file).expanduser()), folder)
    record = CodeCopy(
        code=code.digest,
        base=str(base),
        results=os.path.relpath(output, base),
        folder=os.path.relpath(folder, base),
        place=f"{file}:{kind}",
        roots=[os.path.relpath(root, base) for root in roots],
        files={os.path.relpath(path, base): _digest(source) for path, source in own.items()},
    )
    write_json(target.with_suffix(".json"), record)
    with writing_in(target):
        (target / record.folder).mkdir(parents=True, exist_ok=True)
        for path, source in own.items():
            if holds_credential(source.decode(errors="replace")):
                say(
                    f"Warning: {path} seems to hold a credential, so the results get no copy of it. To have "
                    "the reward work elsewhere, read that value from an option or from os.environ."
                )
                continue
            (copy := target / path.relative_to(base)).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(source)


def located(encoded: str, name: str, output: Path) -> str:
    """The definition, pointing to the code that the run used.

    The original comes before the copy, also where it moved with the results, since data may lie beside it.
    """
    definition, target = msgspec.json.decode(encoded, type=Definition), Layout(output).environment_code / name
    if not (path := target.with_suffix(".json")).is_file():
        return encoded
    try:
        record = msgspec.json.decode(path.read_bytes(), type=CodeCopy)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} cannot be read ({error}). Copy the results again.") from None
    if record.code != definition.code:
        return encoded
    beside = absolute(output / os.path.relpath(record.base, Path(record.base, record.results)))
    whole = [
        base
        for base in (Path(record.base), beside, absolute(target))
        if all((base / file).is_file() for file in record.files)
    ]
    same = (b for b in whole if all(_digest((b / f).read_bytes()) == e for f, e in record.files.items()))
    if (base := next(same, whole[0] if whole else absolute(target))) == Path(record.base):
        return encoded
    if lacking := [file for file in record.files if not (base / file).is_file()]:
        say(f"Warning: environment '{name}' lacks {base / lacking[0]}. A file with a key is not copied.")
    return msgspec.structs.replace(
        definition,
        place=record.place,
        folder=str(absolute(base / record.folder)),
        roots=[str(absolute(base / root)) for root in (*record.roots, record.folder)],
        spending=definition.spending and str(absolute(Layout(output).spending)),
    ).encode()


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:32]
