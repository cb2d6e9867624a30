"""Small asyncio tools for the agent's loop. They import nothing else of the agent."""
