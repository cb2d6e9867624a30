"""Plans a job file and carries it out, for `submit` and `plan`.

This package talks to the coordinator, and through it to the agents. `probe` and `release` use its
`agent_calls` too. It may import `views`.
"""
