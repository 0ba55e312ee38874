"""Run under torchrun: takes each job of a JSON file on all the ranks. A launch is slow, so one serves many cases."""

import json
import sys
from pathlib import Path

from longthink.core import Artifact
from support.training import run_stage

for job in json.loads(Path(sys.argv[1]).read_text()):
    inputs = {name: Artifact.model_validate(artifact) for name, artifact in job["inputs"].items()}
    run_stage(job["kind"], Path(job["folder"]), inputs, **job["settings"])
