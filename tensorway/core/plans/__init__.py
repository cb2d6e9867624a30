"""The planner's input (`problem`), its output (`program`), and one run of that output (`run`).

The planner, the daemons and the backends all rely on these values. They may import `tensors` and
`cluster`.
"""
