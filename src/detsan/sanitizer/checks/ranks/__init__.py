"""Ranks that run different collectives, and so hang."""
