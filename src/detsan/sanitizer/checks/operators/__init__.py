"""Checking an operator's arguments before its kernel runs."""
