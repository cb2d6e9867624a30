"""Works out what a request means now: which version, which tensors, and from which holders.

It reads the registries and changes nothing in them.
"""
