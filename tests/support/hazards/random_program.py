"""A seeded program that trains while using graphs, streams, threads and cached addresses."""

import concurrent.futures
import io
import random
from collections.abc import Callable
from typing import Any

import torch

import spillway
from support.hazards import holders, steps
from support.hazards.common import (
    allocate_activation,
    compute_digest,
    create_parameters,
    delay_stream,
    get_parameters,
    get_state,
    limit_memory,
    run_step,
)

_ITERATION_COUNT = 26


def _sample_values(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach()[::509].clone() for tensor in tensors]


class _Job:
    """One optimizer and every holder of its state. It steps on one stream at a time."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        parameters = [
            create_parameters(1, self._random.choice([0.03, 0.5, 1, 2.5]), seed + index)[0]
            for index in range(self._random.randint(2, 4))
        ]
        optimizer_class: Any = self._random.choice(
            [torch.optim.AdamW, torch.optim.NAdam, torch.optim.RMSprop]
        )
        implementations = list(steps.IMPLEMENTATIONS.values())[
            : 3 if optimizer_class is torch.optim.AdamW else 2
        ]
        self._optimizer = optimizer_class(parameters, **self._random.choice(implementations))
        self._stepped = torch.cuda.Event()
        self._optimizer.register_step_post_hook(lambda *_: self._stepped.record())
        self._table = torch.zeros(1 << 19, device="cuda")
        spillway.mark_spillable(self._table)
        self._stream, self._side_stream = torch.cuda.current_stream(), torch.cuda.Stream()
        self._table_stream = torch.cuda.Stream()
        self._table_stream.wait_stream(self._stream)
        self._addresses: list[tuple[int, int]] = []
        self._graphs: list[tuple[torch.cuda.CUDAGraph, torch.Tensor]] = []
        self._views: list[torch.Tensor] = []
        self._observed: list[torch.Tensor] = []

    def run_iteration(self, step: int, activation_mib: int) -> None:
        with torch.cuda.stream(self._stream):
            self._stream.wait_stream(self._side_stream)
            run_step(self._optimizer, step % 3, activation_mib)
        actions: list[Callable[[], None]] = [
            self._copy_on_side_stream,
            self._replay_graphs,
            self._update_table,
            self._write_through_addresses,
        ]
        if self._random.random() < 0.3:
            rare_actions = [self._cache_address, self._hold_view, self._resume, self._switch_stream]
            actions.append(self._random.choice(rare_actions))
        for action in actions:
            with torch.cuda.stream(self._stream):
                action()

    def change_graphs(self) -> None:
        """No other thread may use CUDA meanwhile."""
        if self._random.random() < 0.1:
            self._graphs.clear()
        elif self._random.random() < 0.06:
            tensor, total = self._choose_state(), torch.zeros(8, device="cuda")
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                total.add_(tensor[-8:])
            self._graphs.append((graph, total))

    def take_digest(self) -> str:
        torch.cuda.synchronize()
        tensors = [*get_parameters(self._optimizer), *get_state(self._optimizer), *self._views]
        totals = [total for _, total in self._graphs]
        digest = compute_digest(
            [*self._observed, *totals, *_sample_values([*tensors, self._table])]
        )
        self._observed.clear()
        return digest

    def _choose_state(self) -> torch.Tensor:
        return self._random.choice(get_state(self._optimizer))

    def _copy_on_side_stream(self) -> None:
        self._side_stream.wait_event(self._stepped)
        with torch.cuda.stream(self._side_stream):
            self._observed += _sample_values([self._choose_state()])

    def _update_table(self) -> None:
        with torch.cuda.stream(self._table_stream):
            delay_stream()
            self._table.add_(1)

    def _replay_graphs(self) -> None:
        for graph, _ in self._graphs:
            graph.replay()

    def _cache_address(self) -> None:
        tensor = self._choose_state()
        read_address = self._random.choice(list(holders.ADDRESS_READERS.values()))
        self._addresses.append((read_address(tensor), tensor.nbytes // 8 * 4))

    def _write_through_addresses(self) -> None:
        self._stream.wait_stream(self._side_stream)
        for address, size in self._addresses:
            holders.fill_with_zeros(address, size)

    def _hold_view(self) -> None:
        self._views.append(self._choose_state()[1:])

    def _resume(self) -> None:
        torch.cuda.synchronize()
        torch.save(self._optimizer.state_dict(), checkpoint := io.BytesIO())
        self._addresses.clear()
        if not self._graphs:
            self._optimizer.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), "cpu"))

    def _switch_stream(self) -> None:
        previous, self._stream = self._stream, torch.cuda.Stream()
        self._stream.wait_stream(previous)


def run_random_program(seed: int) -> list[str]:
    """Return a digest of each job for every fourth iteration."""
    generator = random.Random(seed)
    limit_memory(generator.choice([32, 40, 56]))
    jobs = [_Job(generator.getrandbits(30)) for _ in range(generator.randint(1, 3))]
    spike_steps = {generator.randrange(1, 6), generator.randrange(_ITERATION_COUNT)}
    digests = []
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        for step in range(_ITERATION_COUNT):
            allocate_activation(generator.choice([34, 58]) if step in spike_steps else 0)
            run: Any = pool.map if generator.random() < 0.3 else map
            sizes = [generator.randrange(6) for _ in jobs]
            list(run(_Job.run_iteration, jobs, [step] * len(jobs), sizes))
            for job in jobs:
                job.change_graphs()
            if step % 4 == 1:
                digests += [job.take_digest() for job in jobs]
    return digests
