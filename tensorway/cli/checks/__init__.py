"""The checks of `tensorway doctor`: the driver, the libraries, small copies, and a whole cluster.

This package may start a local cluster. It imports no other folder of the command line.
"""
