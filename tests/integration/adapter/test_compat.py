"""Tests the start-up probe of PyTorch's private names."""

import pytest

from support.subprocesses import GIB, create_environment, get_log_lines, run_python

_TRAINING = """
import sys, torch
exec(sys.argv[1])
model = torch.nn.Linear(256, 256).cuda()
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
model(torch.empty(4, 256, device="cuda")).sum().backward()
optimizer.step()
print(torch.cuda.get_allocator_backend())
"""


def _train_and_get_warnings(statement):
    """Run `statement` before CUDA starts, then one training step."""
    child = run_python(_TRAINING, create_environment(conf="log:warning", memory=GIB), statement)
    assert child.stdout == "spillway\n"
    assert "Traceback" not in child.stderr
    return get_log_lines(child)


@pytest.mark.smoke
def test_supported_pytorch_has_every_private_name():
    assert _train_and_get_warnings("") == []


def test_missing_update_function_warns_and_leaves_the_others_sliced():
    statement = """if True:
        import atexit
        adam = sys.modules["torch.optim.adam"]
        original = adam._single_tensor_adam
        del adam._multi_tensor_adam
        atexit.register(lambda: adam._single_tensor_adam is original and print("not wrapped"))
    """
    (warning,) = _train_and_get_warnings(statement)
    assert "has no torch.optim.adam._multi_tensor_adam" in warning
    assert "will not be sliced" in warning


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("torch._C._to_dlpack_versioned", "no tensor will move"),
        ("torch._C._data_address", "no tensor will move"),
        ("torch._C._cuda_memorySnapshot", "recording"),
    ],
)
def test_missing_name_warns_and_training_continues(name, loss):
    warnings = _train_and_get_warnings(f"del {name}")
    assert all(name in warning for warning in warnings)
    assert any(loss in warning for warning in warnings)
