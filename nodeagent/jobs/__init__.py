"""Loading and saving for job files, as an ordinary client beside the agent."""
