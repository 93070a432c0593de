"""vLLM's official wheel for NVIDIA GPUs on a host that has none, as one of six cards."""

import contextlib
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

from autotune.engine.deployment import Deployment
from autotune.engine.dry_runner import DryRunner
from autotune.engine.questions import questioned
from autotune.engine.spelling import adapt_launch
from autotune.execution.probe import probe_host
from autotune.hardware.gpus import Gpu
from autotune.study.setup.definition import define
from autotune.study.setup.plan import make_problem, values_to_ask
from autotune.study.setup.spec import StudySpec
from tests.rig import DATA, ROOT

CHECKPOINTS = DATA / "checkpoints"
INSTALL = Path(os.environ.get("VLLM_CUDA_BUILD") or ROOT / ".vllm/cuda")
CARDS = {86: 24, 89: 24, 90: 80, 100: 180, 120: 32, 121: 120}
"""Each compute capability, with its card's GiB."""


def environment():
    """The variables under which the wheel can be imported here. Its driver library finds no device."""
    if not (library := INSTALL / "no-driver/libcuda.so.1").exists():
        library.parent.mkdir(exist_ok=True)
        modules = [path for name in ("vllm", "humming") for path in INSTALL.glob(f"lib/*/site-packages/{name}/**/*.so")]
        symbols = subprocess.run(["nm", "-D", "--undefined-only", *modules], capture_output=True, text=True).stdout
        source = "".join(
            f"int {name}() {{ return 100; }}\n" for name in {"cuInit", *re.findall(r" (cu[A-Z]\w+)", symbols)}
        )
        draft = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", draft], input=source, text=True, check=True)
        draft.replace(library)
    site = str(Path(__file__).with_name("site"))
    return {"LD_LIBRARY_PATH": str(library.parent), "PYTHONPATH": site, "HF_HUB_OFFLINE": "1"}


class Card(contextlib.ExitStack):
    """Two cards of one kind. A single process answers for all models, which saves importing vLLM again."""

    def __init__(self, sm, count=2):
        super().__init__()
        size = CARDS[sm] * 2**30
        card = {"name": "NVIDIA card", "total_bytes": size, "free_bytes": size, "sm": sm, "unified": sm == 121}
        self._gpus = [Gpu(index=index, uuid=f"GPU-{index}", driver="600", **card) for index in range(count)]
        self._runner = None
        self.enter_context(mock.patch.dict(os.environ, environment()))

    def plan(self, checkpoint, **options):
        """The problem, made as `autotune plan` makes it."""
        spec = StudySpec(model=str(CHECKPOINTS / checkpoint), vllm=str(INSTALL / "bin/vllm"), **options)
        definition = define(spec)[0]
        probed = probe_host(definition.launch, self._gpus, {})
        launch = adapt_launch(probed.launch, probed.install)[0]
        deployment = Deployment(**probed._replace(launch=launch)._asdict(), gpus=self._gpus, widest=len(self._gpus))
        self._runner = self._runner or self.enter_context(contextlib.closing(DryRunner(deployment, {})))
        return make_problem(definition, questioned(deployment, values_to_ask(definition, deployment), self.ask), [])

    def ask(self, questions):
        return self._runner.ask(questions)
