"""Which device the other steps run on."""

from pathlib import Path

import torch

from rollmill.core.errors import InfrastructureError


def check_device(folder: Path, device: str) -> str:
    torch.set_num_threads(1)  # more only slow so small a model down
    if device == "cpu":
        return f"there is no GPU, so the same steps run on the CPU, with torch {torch.__version__}"
    if not torch.cuda.is_available():
        raise InfrastructureError(f"There is a GPU, but torch {torch.__version__} cannot use it.")
    gibibytes = torch.cuda.mem_get_info()[1] / 2**30
    return f"{torch.cuda.get_device_name()}, {gibibytes:.0f} GiB, with torch {torch.__version__}"
