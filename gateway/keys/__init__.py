"""API keys and teams: reading their files, following changes to them, and finding a key's team."""
