import sys

from benchmarks.support.report import show
from benchmarks.wan import main

show(main(*sys.argv[1:]))
