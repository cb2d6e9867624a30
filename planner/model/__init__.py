"""The cluster as the planner sees it: links, their capacities, and how they are shared.

Every pass may import this. It imports no pass.
"""
