import pytest

from tests.rig import Rig


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    try:
        rig.assert_nothing_is_left()
    finally:
        for process in rig.survivors():
            process.kill()
