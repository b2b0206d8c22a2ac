"""One module or folder per dataset format. A folder has a reader, an editor and perhaps a writer.

No format imports another. `reading` and `editing` hold what they share.
"""
