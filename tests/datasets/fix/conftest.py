from itertools import count

import pytest

import detsan
from detsan.datasets.fix import CHANGE_LIST


def _contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.name != CHANGE_LIST)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


class Copy:
    """A repaired copy. Asserts that the source is unchanged, and a second repair does nothing."""

    def __init__(self, source, folder, **options):
        self.root = folder / "copy"
        home = source if source.is_dir() else source.parent
        self.source_files = _contents(home)
        self.repair = detsan.fix(source, out=self.root, **options)
        self.files = _contents(self.root)
        assert _contents(home) == self.source_files
        again = detsan.fix(self.root, out=folder / "again", **options)
        assert again.changes == ()
        assert _contents(folder / "again") == self.files

    def text(self, file):
        return self.files[file].decode()

    @property
    def actions(self):
        return [change.action for change in self.repair.changes]

    @property
    def left(self):
        return [f.rule for f in self.repair.findings if f.severity != "note"]

    @property
    def touched(self):
        names = self.files.keys() | self.source_files.keys()
        return sorted(n for n in names if self.files.get(n) != self.source_files.get(n))


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture(scope="session")
def repaired(tmp_path_factory):
    folders = (tmp_path_factory.mktemp("repair") for _ in count())
    return lambda source, **options: Copy(source, next(folders), **options)


@pytest.fixture(scope="session")
def contents():
    return _contents
