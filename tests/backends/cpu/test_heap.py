import platform
import subprocess
import sys

import pytest

# The heap's settings cannot be undone, so this has a process of its own.
STRANDING = """
import time
from jaxtrain.backends.cpu import heap

SIZE = 2**28
keeping = heap.keeping_freed_memory()
keeping.__enter__()
before = heap._resident_bytes()

def holds_one_buffer():
    for _ in range(600):
        time.sleep(0.05)
        if heap._resident_bytes() - before < 1.5 * SIZE:
            time.sleep(0.5)  # a fill holds the GIL, which the watcher needs to note the new size
            return True

buffer, neighbour = b"1" * SIZE, b"1" * 2**22
for size in (SIZE + 2**20, SIZE - 2**20):  # too large for the first place, and then back in it
    del buffer
    buffer = b"2" * size
    print(holds_one_buffer())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is glibc's")
def test_the_place_that_a_buffer_has_left_is_released():
    result = subprocess.run([sys.executable, "-c", STRANDING], capture_output=True, text=True)
    assert result.stdout.split() == ["True", "True"], result.stderr
