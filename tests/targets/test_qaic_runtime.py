"""How the session treats `qaicrt`, and each way in which that can fail."""

import pytest

import qiln
from qiln import LLM
from qiln.errors import OptionError, TargetError
from qiln.runner import Chunk
from qiln.targets.qaic.session import QaicSession
from tests.support.qaic import stand_in_sdk
from tests.targets.platforms import CHUNK, CTX_LEN

# A failure to close shows only as an exception in the engine's thread.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture(scope="module")
def package(tiny_gpt2, tmp_path_factory):
    with stand_in_sdk(tmp_path_factory.mktemp("sdk")):
        return qiln.compile(tiny_gpt2, target="qaic", ctx_len=CTX_LEN, prefill_chunk=CHUNK)


@pytest.mark.parametrize(
    "call",
    [
        *("getDeviceIds", "getIoDescriptor", "load", "activate", "setLogLevel"),
        *("setData", "enqueue", "waitForCompletion", "getData", "deactivate"),
    ],
)
def test_every_status_is_checked(call, qaic_sdk, package):
    qaic_sdk.runtime.FAULTS[call] = "QS_DEV_ERROR"
    with pytest.raises(TargetError, match=r"(?s)QS_DEV_ERROR.*qaic-util -q"), LLM(package) as llm:
        llm.runner.session.enable_debug_logs()
        llm.runner.step([Chunk([1, 2], 0, [0])])
        llm.runner.session.deactivate()


@pytest.mark.parametrize(
    ("status", "advice"),
    [
        ("QS_BUSY", "busy: end the program that holds it, or choose another"),
        ("QS_NOMEM", "use more devices"),
        ("QS_PERM", "join the group"),
    ],
)
def test_a_device_that_cannot_be_had_says_what_to_do(status, advice, qaic_sdk, package):
    qaic_sdk.runtime.FAULTS["activate"] = status
    with pytest.raises(TargetError, match=advice):
        LLM(package)


def test_an_unknown_device_is_refused_with_those_that_exist(qaic_sdk, package):
    with pytest.raises(OptionError, match=r"\[7\].*\[0, 1, 2, 3\]"):
        LLM(package, devices=[7])
    qaic_sdk.runtime.DEVICES.clear()
    with pytest.raises(TargetError, match="sees no card"):
        LLM(package)


def test_a_program_that_the_runtime_cannot_read(qaic_sdk, tmp_path):
    (tmp_path / "programqpc.bin").write_bytes(b"not a program")
    with pytest.raises(TargetError, match="opening the program failed"):
        QaicSession(tmp_path)


def test_descriptor_code_that_protobuf_refuses_says_what_to_do(qaic_sdk, package):
    old = 'raise TypeError("Descriptors cannot be created directly.")'
    (qaic_sdk.root / "dev" / "python" / "QAicApi_pb2.py").write_text(old)
    with pytest.raises(TargetError, match="PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=python"):
        LLM(package)


def test_prefill_is_found_by_its_size(qaic_sdk, package):
    with LLM(package) as llm:  # the stand-in lists decode first
        signature = llm.runner.session.signature
        assert [signature.dims("input_ids", n) for n in (0, 1)] == [[1, CHUNK], [1, 1]]


def test_kv_stays_on_the_device_and_closing_frees_it(qaic_sdk, package):
    with LLM(package) as llm:
        (program,) = qaic_sdk.runtime.PROGRAMS
        llm.runner.write_kv(0, [0], *llm.runner.read_kv(0, [0], 0))
        program.bytes_moved = 0
        llm.runner.step([Chunk([1], 0, [0])])
        assert program.bytes_moved == 8 + 8 + 4 * llm.info.vocab_size
        assert program.active
    assert not program.active
