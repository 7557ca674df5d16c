"""Run conda-forge's actionlint, with shellcheck for the scripts in the workflows."""

import subprocess
import sys

from vllm_forge import network, process, settings
from vllm_forge.cli.terminal import Plain
from vllm_forge.context import Context
from vllm_forge.envs import conda
from vllm_forge.matrix import catalog

ctx = Context(settings.load({}), Plain())
with network.configured(ctx.settings):
    tools = conda.prefix(ctx, catalog.conda_lock("actionlint-x86_64"), "actionlint") / "bin"
sys.exit(subprocess.call([tools / "actionlint"], env=process.environment(path=[tools])))
