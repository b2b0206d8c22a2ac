"""Runs the checks: it follows the script through its steps, and reports what they find."""
