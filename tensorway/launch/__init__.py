"""Start a coordinator and agents."""
