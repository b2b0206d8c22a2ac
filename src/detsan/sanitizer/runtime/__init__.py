"""What a watched process needs, with or without torch: patches, import hooks, journal, settings.

Every Python process of a watched command imports this package as it starts, so it imports only the
standard library, and this file imports nothing.
"""
