"""What an error leaves behind, and running it again. docs/formats.md gives the format."""
