"""Run a Staticfire stage on this machine: `python local_runner.py STAGE [flags]`, the same as `staticfire STAGE`."""

import sys

from staticfire.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
