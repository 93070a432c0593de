import pytest

from tests.rig import Rig, wait_for


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    try:
        wait_for(lambda: not rig.survivors(), seconds=30)
    finally:
        for process in rig.survivors():
            process.kill()
