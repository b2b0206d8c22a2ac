"""The parent process: it starts a command under the sanitizer, and merges its processes' findings.

The processes share nothing but a folder.
"""
