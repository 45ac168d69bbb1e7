"""`python -m second_device script.py ...` runs a script on a machine that has the device."""

import runpy
import sys

sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
