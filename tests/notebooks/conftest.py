import html
import re
from dataclasses import dataclass
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from scripts import ENVIRONMENT

EXAMPLE = Path(__file__).parents[2] / "examples" / "notebook.ipynb"


@dataclass
class Cell:
    """What a cell has shown."""

    number: int
    outputs: list

    @property
    def displays(self):
        shown = (each.get("data", {}).get("text/html") for each in self.outputs)
        return [each for each in shown if each]

    @property
    def words(self):
        """The text of its HTML, without the inline page."""
        markup = re.sub(r'srcdoc="[^"]*"', "", "".join(self.displays))
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())

    @property
    def page(self):
        found = re.search(r'srcdoc="([^"]*)"', "".join(self.displays))
        return found and html.unescape(found[1])

    @property
    def traceback(self):
        return "\n".join(line for each in self.outputs for line in each.get("traceback", ()))

    @property
    def printed(self):
        return "".join(each.get("text", "") for each in self.outputs)


class Kernel:
    def __init__(self, client, folder):
        self._client, self.folder = client, folder

    def run_silently(self, source):
        """Run code outside any cell, as a startup file or an editor does."""
        self._client.kc.execute(source, silent=True)

    def run(self, source):
        cells = self._client.nb.cells
        cells.append(nbformat.v4.new_code_cell(source))
        cell = self._client.execute_cell(cells[-1], len(cells) - 1)
        return Cell(cell.execution_count, cell.outputs)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """A real kernel, which talks through files and not through TCP."""
    folder = tmp_path_factory.mktemp("notebook")
    client = NotebookClient(nbformat.v4.new_notebook(), allow_errors=True, timeout=240)
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path_factory.mktemp("k") / "s")
    own = {name: str(tmp_path_factory.mktemp("home")) for name in ("IPYTHONDIR", "XDG_CACHE_HOME")}
    with client.setup_kernel(cwd=folder, env=ENVIRONMENT | own, cleanup_kc=True):
        yield Kernel(client, folder)
    assert not list(Path(own["XDG_CACHE_HOME"]).glob("detsan-runs/*"))


@pytest.fixture(scope="module")
def example(kernel):
    """The outputs of the example's code cells. Later cells may use its names."""
    cells = nbformat.read(EXAMPLE, 4).cells
    return [kernel.run(cell.source) for cell in cells if cell.cell_type == "code"]
