"""Whether a recipe can run here, found out before any job starts and without importing torch."""

import shutil
from importlib.util import find_spec

from rollmill.core.config.training import Recipe
from rollmill.core.errors import ConfigError

INSTALL_COMMAND = "pip install 'rollmill[train]'"


def check_training(key: str, recipe: Recipe) -> None:
    if recipe.command:
        if shutil.which(recipe.command[0]) is None:
            raise ConfigError(
                f"{key}.command: '{recipe.command[0]}' is not an executable file or a program on PATH."
            )
    elif missing := [name for name in ("trl", "peft", "torch") if find_spec(name) is None]:
        raise ConfigError(f"{key}: training needs {', '.join(missing)}. Run `{INSTALL_COMMAND}`.")
