"""The checks of `tensorway doctor`: the driver, the libraries, and small real copies.

This package may start a local cluster. It imports no other folder of the command line.
"""
