"""The coordinator: it knows the nodes, sets and versions, and decides which copies run.

`rpc` turns each call into a task, and the `executor` runs the tasks on one thread. `schedule` asks
`resolve` what can start, gets a plan from `planning`, and starts an `attempt`. No tensor byte
passes through here. It may import the planner, but not the agent or the backends.
"""
