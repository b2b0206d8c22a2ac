"""Reads LabelMe: one JSON file per image. AnyLabeling and X-AnyLabeling save the same."""
