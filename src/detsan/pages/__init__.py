"""Pictures, charts and HTML pages.

A `Picture` says what to show. `raster.py` draws it into an image, and `html.py` into elements that
a browser can hide and point at. A page is a template that extends `base.html` and lists `Card`s.
"""
