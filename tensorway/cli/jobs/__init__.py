"""The steps of a job file that commands share: plan it, then load, copy and save.

It talks to the coordinator and, through it, to agents. It may import `views`.
"""
