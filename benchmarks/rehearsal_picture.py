"""Makes the README's picture of a rehearsal's proofs.

python benchmarks/rehearsal_picture.py docs/rehearsal.jpg

It rehearses the demo's script with the wrong decoder, and opens the run's page.
"""

import io
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from browser import opened
from PIL import Image, ImageOps

from detsan.api.demo import catch_bug
from detsan.api.demo.cells import write_cells


def main():
    with tempfile.TemporaryDirectory() as scratch:
        write_cells(Path(scratch, "cells"))
        catch_bug(Path(scratch), "decode_cells.py", "--rehearse", "--html", "run.html")
        with opened(Path(scratch, "run.html")) as browser:
            proofs = browser.find_element("css selector", ".proofs")
            picture = Image.open(io.BytesIO(proofs.screenshot_as_png)).convert("RGB")
            # The script prints no figure, so the third proof has nothing to show.
            width = proofs.find_elements("xpath", "div")[2].rect["x"] - proofs.rect["x"] - 24
    picture = ImageOps.expand(picture.crop((0, 0, width, picture.height)), 12, "white")
    picture.save(sys.argv[1], quality=88)


if __name__ == "__main__":
    main()
