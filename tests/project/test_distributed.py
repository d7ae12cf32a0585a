import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.project import two_processes


@pytest.mark.slow
def test_train_in_two_processes_and_resume_on_other_devices(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    command = [sys.executable, "-m", two_processes.__name__, port]
    workers = [
        subprocess.Popen([*command, rank, tmp_path / "run"], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]

    devices = jax.devices("cpu")
    _, unbroken = two_processes.train(devices[:1], 20)
    run, resumed = two_processes.train(devices, 10, restore=tmp_path / "run")
    np.testing.assert_allclose([float(output.split()[-1]) for output in outputs], unbroken[9], 1e-3)
    np.testing.assert_allclose(resumed, unbroken[10:], rtol=1e-3)
    assert unbroken[-1] < unbroken[0] / 2
    for moments in jax.tree.leaves(run["state"][0].mu_nu_16bit):
        assert moments.addressable_shards[0].data.size == moments.size // 8
