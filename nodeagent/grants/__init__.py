"""Page copies that two agents carry out between them, under a grant from the coordinator.

`service` is the way in. It may import `runs`, `ranks` and `workers`. A request that is unusual in
any way is left to the coordinator, which also words the errors of bad input.
"""
