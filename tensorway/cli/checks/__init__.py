"""What `tensorway doctor` checks: the driver, the libraries, and small real copies.

It may start a local cluster, and imports no other folder of the command line.
"""
