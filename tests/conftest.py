import re
import sys

import onnxruntime
import pytest
import torch

if sys.platform == "win32":  # these need fork, `resource`, or signals that can be caught
    collect_ignore = ["test_progress.py", "test_resume.py"]

    def pytest_collection_modifyitems(items):
        for item in items:
            if re.search("SIG[A-Z]|sigterm|signal|a_stop_does", item.name):
                item.add_marker(pytest.mark.skip(reason="it sends a signal"))


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """Importing quantecon gives torch a thread for each core, whatever OMP_NUM_THREADS says. They
    would wait on the other workers' cores, which makes a small network thirty times slower.
    """
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def own_key(tmp_path_factory):
    """Folders are signed with a key of the tests' own."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_DATA_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"):
            patch.setenv(name, str(tmp_path_factory.getbasetemp() / "home"))
        patch.chdir(tmp_path_factory.mktemp("work"))  # a real system's run is saved under ./runs
        yield


@pytest.fixture(autouse=True)
def seeded_exports():
    """An exported policy that explores draws from onnxruntime's own generator."""
    onnxruntime.set_seed(0)
