"""What every part of the configuration shares."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints, model_validator
from pydantic_core import PydanticCustomError

from rollmill.core.errors import suggest

# Names become folder names and Snakemake wildcards.
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]*"
Name = Annotated[str, StringConstraints(pattern=f"^{NAME_PATTERN}$")]
Place = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]  # noqa: PTH111, never raises


def complaint(key: str, message: str) -> PydanticCustomError:
    """An error for a validator to raise about `key`, which is relative to its section."""
    return PydanticCustomError("complaint", "{message}", {"key": key, "message": message})


class Section(BaseModel):
    """The docstring under each field is its entry in the configuration reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise complaint(str(key), f"unknown key. {suggest(str(key), cls.model_fields)}")
        return given
