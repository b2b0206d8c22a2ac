"""The parent process: it starts a command under the sanitizer, and merges its processes' findings.

The processes communicate only through a shared folder.
"""
