"""`run --html`: a page with the findings, and with the first batches as the model got them.

    in the watched process   batches.py chooses batches, and recorder.py copies them
    in the shared folder     saved.py
    in the launcher          comparison.py draws them, and page.py writes the page

The launcher's files import no torch.
"""
