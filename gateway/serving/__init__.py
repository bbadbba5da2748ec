"""The served models and their engines, and the way from a neutral request to its reply."""
