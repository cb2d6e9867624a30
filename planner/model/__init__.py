"""The cluster as the planner sees it: links, their capacities, and how they are shared.

The passes, the analysis and the verifier may import this. It imports no pass.
"""
