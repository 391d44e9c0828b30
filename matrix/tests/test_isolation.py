import os
import signal
import sys
import time

import pytest

pytest.importorskip("resource", reason="the sweep forks, and limits memory")
from matrix.isolation import Lost, isolated

pytestmark = [
    pytest.mark.newest,
    pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning"),
]


def test_the_result_comes_from_another_process():
    assert isolated(os.getppid) == os.getpid()


def test_a_crash_is_reported():
    with pytest.raises(Lost, match="killed by SIGKILL"):
        isolated(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(Lost, match="exit status 3"):
        isolated(os._exit, 3)


def test_a_hang_is_cut_short():
    with pytest.raises(Lost, match=r"no result after 0\.1 seconds"):
        isolated(time.sleep, 600, seconds=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_memory_is_limited():
    with pytest.raises(Lost, match="exit status 1"):
        isolated(lambda: len(bytes(9 << 30)))
