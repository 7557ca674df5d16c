"""Runs in a real prefix: saves the tiny checkpoints that the first argument describes."""

import json
import sys
from pathlib import Path

from forge_checkpoints import make_model, make_processor
from forge_formats import quantise

for name, case in json.loads(sys.argv[1]).items():
    model = make_model(case["architecture"], case["config"], Path(name))
    make_processor(case["task"], model.config).save_pretrained(name)
    if case["format"]:
        quantise(model, Path(name), case["format"])
