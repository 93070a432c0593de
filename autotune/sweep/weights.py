"""Fetching a sweep's weights before its budget begins."""

import shutil
from collections.abc import Callable, Mapping

from autotune.engine.deployment import Deployment
from autotune.errors import InputError
from autotune.execution.probe import hub_files
from autotune.hardware.model_files import HubFiles
from autotune.units import GIB


def fetch_all(cells: Mapping[str, tuple[Deployment, dict[str, str]]], say: Callable[[str], None]) -> dict[str, str]:
    """Download what each cell lacks, and say first what the disk needs. Returns why a cell's weights cannot be had."""
    errors, missing = dict[str, str](), dict[HubFiles, list[str]]()
    for name, (deployment, secrets) in cells.items():
        lacks = deployment.checkpoint.commit and not (deployment.checkpoint.weights or deployment.random_weights)
        if lacks and (files := hub_files(deployment.launch, secrets)):
            missing.setdefault(files, []).append(name)
    sizes = {files: files.missing_bytes() for files in missing}
    if sizes:
        free = shutil.disk_usage(next(iter(sizes)).nearest_folder).free
        say(
            f"Downloading {sum(sizes.values()) / GIB:.1f} GiB of weights first. The disk has {free / GIB:.1f} GiB free."
        )
    for files, names in missing.items():
        try:
            if sizes[files] > (free := shutil.disk_usage(files.nearest_folder).free):
                raise InputError(
                    f"The weights of {files.model} need {sizes[files] / GIB:.1f} GiB, and {files.nearest_folder} has "
                    f"{free / GIB:.1f}. Free some space, or set HF_HOME to another disk."
                )
            files.download()
        except InputError as error:
            errors |= dict.fromkeys(names, str(error))
    return errors
