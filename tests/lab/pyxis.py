#!/usr/bin/python3
"""A fake srun with pyxis, which accepts only pyxis's documented options and runs the real srun.

An image is a tar file. A task finds it unpacked in $IMAGE, with $IMAGE/bin first on its PATH.
Nothing is isolated or mounted. Each call is logged to ../pyxis.log, relative to this file.
"""

import json
import os
import re
import sys
from pathlib import Path

DOCUMENTED_OPTIONS = {
    "--container-image": r"/.+|(\w+@)?([\w.:-]+#)?[\w/-]+(:[\w.-]+)?",
    "--container-mounts": r"[^:,]+:[^:,]+(:[\w+]+)?(,[^:,]+:[^:,]+(:[\w+]+)?)*",
    "--container-save": r"/.+",
    "--container-writable": "",
    "--container-remap-root": "",
    "--no-container-remap-root": "",
    "--no-container-mount-home": "",
}
REGISTRY_IMAGE = "nvcr.io#nvidia/pytorch:21.09-py3"
ENTER = f"""
image=$1 save=$2; shift 2
if [ "$image" != '{REGISTRY_IMAGE}' ] && [ ! -f "$image" ]; then
  echo "slurmstepd: error: pyxis: failed to import docker image: $image" >&2; exit 1
fi
export IMAGE=/run/containers/$SLURM_JOB_ID.$SLURM_STEP_ID.$SLURM_LOCALID
export PATH=$IMAGE/bin:$PATH
mkdir -p "$IMAGE/bin"
[ ! -f "$image" ] || tar -xf "$image" -C "$IMAGE"
"$@"; status=$?
[ -z "$save" ] || tar -cf "$save" -C "$IMAGE" .
exit $status
"""


def main(arguments):
    first = next(n for n, argument in enumerate(arguments) if not argument.startswith("-"))
    options, command = arguments[:first], arguments[first:]
    pyxis_options = dict(
        option.partition("=")[::2] for option in options if "container" in option[:20]
    )
    for name, value in pyxis_options.items():
        if name not in DOCUMENTED_OPTIONS or not re.fullmatch(DOCUMENTED_OPTIONS[name], value):
            sys.exit(f"srun: error: pyxis: {name}={value} is not a documented option")
    if pyxis_options:
        with (Path(__file__).parents[1] / "pyxis.log").open("a") as log:
            log.write(json.dumps(pyxis_options) + "\n")
        image, save = pyxis_options["--container-image"], pyxis_options.get("--container-save", "")
        command = ["bash", "-c", ENTER, "enter", image, save, *command]
    slurm_options = [option for option in options if option.partition("=")[0] not in pyxis_options]
    os.execv("/usr/bin/srun", ["srun", *slurm_options, *command])


if __name__ == "__main__":
    main(sys.argv[1:])
