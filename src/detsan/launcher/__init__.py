"""Starting a command with the sanitizer injected, and merging what its processes found.

The processes share nothing but a run folder. Every Python process of the command imports this
package as it starts, so it imports only the standard library, and this file imports nothing.
"""
