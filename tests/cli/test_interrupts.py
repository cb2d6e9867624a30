import subprocess
import sys

import pytest

# This script turns any exception during an import into an ImportError, as NumPy's C code does.
CTRL_C_INSIDE_AN_IMPORT = """
import runpy, signal, sys
module = sys.argv.pop(1)

def interrupt(event, arguments):
    if event == "import" and arguments[0] == module:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as error:
            raise ImportError(module) from error

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
sys.addaudithook(interrupt)
runpy.run_module("tensorway", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["argparse", "rich", "grpc"])
def test_ctrl_c_inside_an_import_prints_one_line(module):
    # The address is never dialled.
    words = [CTRL_C_INSIDE_AN_IMPORT, module, "status", "--coordinator=127.0.0.1:0"]
    ran = subprocess.run([sys.executable, "-c", *words], capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stderr) == (130, "tensorway: error: interrupted\n")
