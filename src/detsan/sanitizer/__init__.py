"""Everything that runs or watches the user's code. This file imports nothing.

In the user's process the sanitizer is a guest: it imports only torch, NumPy and the standard
library, and leaves a valid run exactly as it was.
"""
