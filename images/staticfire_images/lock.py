"""`python -m staticfire_images.lock [--upgrade]`: write constraints.txt from versions.txt. It needs uv on the PATH.

A pin that still fits stays as it is. Further arguments go to `uv pip compile`.
"""

import shutil
import subprocess
import sys

from staticfire.config.console import say
from staticfire_images import CONSTRAINTS_FILE, INSTALLED, PYTHON, VERSIONS


def main(options: list[str]) -> int:
    if not (uv := shutil.which("uv")):
        say(f"error: This needs uv. Install it with `pip install uv=={VERSIONS['uv']}`.")
        return 2
    # No image installs modal, but its runtime imports the image's copy of any package that they share.
    wanted = "\n".join(f"{name}=={VERSIONS[name]}" for name in sorted({*INSTALLED, "modal"}))
    command = [uv, "pip", "compile", "-", "--output-file", str(CONSTRAINTS_FILE), "--no-header", "--no-annotate"]
    command += ["--python-version", PYTHON, "--python-platform", "x86_64-manylinux_2_36", "--quiet", *options]
    return subprocess.run(command, input=wanted, text=True).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
