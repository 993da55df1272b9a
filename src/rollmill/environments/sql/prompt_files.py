"""The files behind a `prompts` setting: a file, a folder, or a data set on the Hugging Face hub."""

import re
from pathlib import Path

from rollmill.core.errors import ConfigError

# A data set often holds the same rows in several formats. The first of these that it has is read.
_SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?")


def local_prompt_files(prompts: str) -> list[Path]:
    """None for a hub data set."""
    path = Path(prompts)
    if path.exists():
        return _data_files(path) if path.is_dir() else [path]
    if path.suffix in _SUFFIXES or not _HUB_NAME.fullmatch(prompts):
        raise ConfigError(
            f"data: `prompts` is {prompts}, which is neither a file nor a hub name (owner/name)."
        )
    return []


def fetch_prompt_files(prompts: str) -> list[Path]:
    """Downloads a hub data set, or finds it in the hub's cache when there is no network."""
    files = local_prompt_files(prompts)
    if not Path(prompts).exists() and (named := _HUB_NAME.fullmatch(prompts)):
        files = _data_files(_download(named["name"], named["revision"]))
    if not files:
        raise ConfigError(
            f"data: `prompts` is {prompts}, which holds no file ending in {', '.join(_SUFFIXES)}."
        )
    return files


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [f"*{suffix}" for suffix in _SUFFIXES]
    try:
        return Path(snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it is built on
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConfigError(
            f"data: `prompts` is {name}, which is no local file and could not be fetched from the hub: "
            f"{cause}\nCheck the name and HF_TOKEN, or download the data set and give its folder."
        ) from None


def _data_files(folder: Path) -> list[Path]:
    for suffix in _SUFFIXES:
        files = [
            path
            for path in sorted(folder.rglob(f"*{suffix}"))
            if path.name not in _METADATA and not str(path.relative_to(folder)).startswith(".")
        ]
        if files:
            return files
    return []
