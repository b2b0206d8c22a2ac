"""The public functions. Each joins the packages below it, and imports the heavy ones late."""
