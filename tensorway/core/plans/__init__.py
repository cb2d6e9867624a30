"""What the planner is asked, what it answers, and one run of that answer.

The planner, the daemons and the backends all rely on these values. They may import `tensors` and
`cluster`.
"""
