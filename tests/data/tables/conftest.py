import pytest

from postbayes._data.tables import read_table


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Read text or bytes as if they were a user's file."""
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read
