"""One module or folder per dataset format."""
