import numpy as np
import pytest

from tests.images import encode_with_pillow


@pytest.fixture
def save_file(tmp_path):
    """A function that writes `content`, by default a small PNG, to `name` under `tmp_path` and returns its path."""

    def write_file(name, content=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_with_pillow(np.eye(8, dtype=np.uint8)) if content is None else content)
        return path

    return write_file
