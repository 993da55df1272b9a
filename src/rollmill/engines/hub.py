"""Downloads from the Hugging Face hub into its usual cache."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from rollmill.core.errors import InfrastructureError, InputError
from rollmill.core.progress import say
from rollmill.engines.checkpoints import ADAPTER_CONFIG, Part, file_names

LOOKUP_TIMEOUT_S, FILES_AT_ONCE = 15, 8


def download(name: str, revision: str | None, part: Part) -> Path:
    """The snapshot folder. Where the hub cannot be reached, an earlier download serves."""
    try:
        info = HfApi().model_info(name, revision=revision, timeout=LOOKUP_TIMEOUT_S)
        offered = [file.rfilename for file in info.siblings or ()]
        if missing := part.missing(offered):
            raise InputError(f"{name} on the hub holds no {missing}.")
        # File by file, since a mirror may serve the files of a commit and not its listing.
        first, *others = sorted(part.needed(offered), key=lambda file: "/" in file)
        snapshot = Path(hf_hub_download(name, first, revision=revision)).parent
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            list(pool.map(partial(hf_hub_download, name, revision=snapshot.name), others))
        return snapshot
    except InputError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        if folder := downloaded(name, revision, part):
            if not constants.HF_HUB_OFFLINE:
                say(f"{name}: no answer from the hub; using the downloaded revision {folder.name[:12]}.")
            return folder
        raise _explain(name, revision, error) from None


def downloaded(name: str, revision: str | None, part: Part) -> Path | None:
    for landmark in ("config.json", "tokenizer_config.json", ADAPTER_CONFIG):
        found = try_to_load_from_cache(name, landmark, revision=revision)
        if isinstance(found, str) and not part.missing(file_names(Path(found).parent)):
            return Path(found).parent
    return None


def _explain(name: str, revision: str | None, error: Exception) -> Exception:
    if isinstance(error, GatedRepoError):
        return InputError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.")
    if isinstance(error, RevisionNotFoundError):
        return InputError(f"{name} has no revision '{revision}' on the hub.")
    if isinstance(error, RepositoryNotFoundError):
        return InputError(
            f"'{name}' is neither a folder in {Path.cwd()} nor a model on the hub. "
            "Check the name, and run `hf auth login` if it is private."
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return InfrastructureError(
        f"'{name}' is not a folder, is not in {constants.HF_HUB_CACHE}, and cannot be downloaded ({reason}). "
        "Run once on a machine with a network and the same HF_HOME, or name a folder."
    )
