"""Builds the environments of child processes, and runs commands in them."""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import torch

import environments
from simulated_gpu import launch
from support import paths

MIB = 1 << 20
GIB = 1 << 30


def allocate_bytes(size, device="cuda"):
    return torch.empty(size, dtype=torch.int8, device=device)


def load_extension(source_name, libraries=()):
    """Load tests/`source_name`, compiling it once for each content and PyTorch version."""
    source = paths.TESTS / source_name
    key = hashlib.sha256(source.read_bytes() + f"{torch.__version__} {torch.__file__}".encode())
    library = paths.CACHE / f"{source.stem}-{key.hexdigest()[:16]}.so"
    if not library.exists():
        torch_directory = Path(torch.__file__).parent
        includes = [torch_directory / "include", torch_directory.parent / "nvidia/cu13/include"]
        command = ["c++", "-std=c++20", "-shared", "-fPIC", *(f"-I{each}" for each in includes)]
        command += [
            source,
            *(torch_directory / "lib" / each for each in ("libc10_cuda.so", *libraries)),
        ]
        paths.CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=paths.CACHE) as directory:
            output = Path(directory, library.name)
            subprocess.run([*command, "-o", output], check=True)
            output.replace(library)
    return ctypes.PyDLL(str(library))


def _configure_child(base, allocator, conf):
    env = environments.select_allocator(base, allocator)
    import_paths = [env.get("PYTHONPATH"), str(paths.BENCH), str(paths.TESTS)]
    return env | {"PYTHONPATH": ":".join(filter(None, import_paths)), "SPILLWAY_CONF": conf}


def create_environment(allocator="spillway", conf="", env=None, **simulator_options):
    """Return the environment of a child on the simulated GPU.

    `conf` is its SPILLWAY_CONF, `env` holds further variables, and `simulator_options` are the
    arguments of `launch.build_environment`.
    """
    simulated = _configure_child(launch.build_environment(**simulator_options), allocator, conf)
    return simulated | {"OMP_NUM_THREADS": "1"} | (env or {})


def create_real_gpu_environment(conf=""):
    """Return the environment of a child on this machine's GPU, under the native allocator."""
    return _configure_child(dict(os.environ), "native", conf)


def run_command(command, env=None, **options):
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, **options)


def run_with_timeout(command, env, timeout_seconds, **options):
    """Run `command`. On a timeout, kill its children too, and return exit status 124 or 137."""
    prefix = ["timeout", "--kill-after=5", str(timeout_seconds)]
    return subprocess.run([*prefix, *command], env=env, stdin=subprocess.DEVNULL, **options)


def run_python(script, env, *arguments, status=0):
    """Run `script` in a new interpreter, and assert that its exit status is `status`."""
    child = run_command([sys.executable, "-c", textwrap.dedent(script), *arguments], env)
    assert child.returncode == status, child.stderr
    return child


def get_log_lines(child):
    return [line for line in child.stderr.splitlines() if line.startswith("[spillway]")]
