import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from qiln import LLM
from tests.support.adapters import tiny_adapter

WORKER_PATH = Path(__file__).with_name("worker_path")
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray on loopback
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_memory_monitor_refresh_ms": "0",  # a busy host is no reason to kill a worker
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One Ray node with two CPUs and an empty Qiln cache, which talks to nothing but itself."""
    home = tmp_path_factory.mktemp("node-home")
    scratch = Path(tempfile.mkdtemp(prefix="ray"))  # socket paths must be short
    with pytest.MonkeyPatch.context() as patch:
        for name, value in PRIVATE.items():
            patch.setenv(name, value)
        import ray

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        # Even with the dashboard and usage statistics off, this process would ask the clouds'
        # metadata addresses where it runs. So would a node that found a TPU.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        patch.setattr("ray._private.accelerators.get_all_accelerator_resource_names", set)
        try:
            with pytest.MonkeyPatch.context() as node_only:
                node_only.setenv("QILN_HOME", str(home))
                node_only.setenv("PYTHONPATH", str(WORKER_PATH), prepend=os.pathsep)
                context = ray.init(
                    "local",
                    num_cpus=2,
                    num_gpus=0,
                    include_dashboard=False,
                    object_store_memory=100 * 2**20,
                    log_to_driver=False,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(scratch),
                    _system_config={"preload_python_modules": ["keep_on_loopback"]},
                )
            address = context.address_info["gcs_address"]
            yield SimpleNamespace(
                ray=ray, address=address, logs=scratch / "session_latest" / "logs"
            )
        finally:
            ray.shutdown()
            shutil.rmtree(scratch, ignore_errors=True)


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory):
    return tiny_adapter(tiny_llama, tmp_path_factory.mktemp("adapter") / "sql")


@pytest.fixture(scope="module")
def alone(tiny_llama, adapter):
    with LLM(tiny_llama, threads=1, adapters={"sql": adapter}) as llm:
        yield llm
