"""Checking the annotation files that the watched script opens, while it trains.

    runtime/opened_files.py   the watched processes note the files that they read
    sources.py                which of those files are annotations
    background.py             a thread of the launcher starts one worker for each dataset
    worker.py                 the worker, a process of low priority, applies the dataset rules
    results.py                what the worker returns, and what the report says about it

Only the worker imports NumPy and the dataset code.
"""
