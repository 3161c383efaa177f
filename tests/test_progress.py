import subprocess
import sys

import pytest

import mbrl_il
from tests.run_toys import LAKE, Chain

# In a process of its own, because tqdm's shared lock is lost for good.
TRAIN_AFTER_A_FORK_DIED_WITH_THE_LOCK = """
import os, signal
from tqdm.auto import tqdm
import mbrl_il

lock = tqdm.get_lock()
if not os.fork():
    lock.acquire()
    os.kill(os.getpid(), signal.SIGKILL)
os.wait()
for progress in (False, True):
    print(len(mbrl_il.train("FrozenLake-v1", steps=20, eval_episodes=0, progress=progress).data))
"""


def test_a_fork_that_is_killed_while_it_draws_a_bar_blocks_no_run():
    command = [sys.executable, "-c", TRAIN_AFTER_A_FORK_DIED_WITH_THE_LOCK]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert done.stdout.split() == ["20", "20"]


@pytest.mark.parametrize(("progress", "shown"), [(True, True), (False, False), (None, False)])
def test_outside_a_terminal_the_bar_shows_only_on_request(progress, shown, capsys):
    mbrl_il.train(Chain, steps=100, progress=progress, **LAKE)
    assert ("100/100" in capsys.readouterr().err) == shown
