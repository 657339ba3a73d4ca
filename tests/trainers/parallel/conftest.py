import pytest
import torch


@pytest.fixture(scope="module")
def two_devices():
    """NCCL cannot put two ranks on one GPU."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.device_count() < 2:
            patch.setenv("TRACEGYM_DEVICE", "cpu")
        yield
