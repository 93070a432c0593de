"""A simulated study of 2,000 trials, stored as a real one is: the driver's memory, a proposal, and the report."""

import resource
import tempfile
import time
from pathlib import Path

from autotune.report.page import render_page
from autotune.report.result import Result
from autotune.search.acquisition import best_candidates
from autotune.search.search import Search
from autotune.study.storage.store import Store
from benchmarks.simulation.scenarios import SCENARIOS, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World


def main():
    scenario = SCENARIOS["32 GB, NVFP4 MoE"]
    with tempfile.TemporaryDirectory() as scratch:
        folder, worker = Path(scratch), SimulatedWorker(World(scenario, 0), 0)
        state = simulate_study(*pose(scenario, 0), worker, budget=1e7, trials=2000, folder=folder)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"Simulated. {len(state.history.trials)} trials on {len(state.history.boots)} boots; the "
            f"driver's peak memory was {peak:.0f} MiB."
        )

        started, search = time.perf_counter(), Search(state.problem, state.history)
        search.update(state.workload, state.pace)
        best_candidates(search)
        print(f"One proposal, with nothing cached: {time.perf_counter() - started:.2f} s")

        started = time.perf_counter()
        page = render_page(Result(Store.open(folder).load()), folder)
        print(
            f"Opening the study and writing its report: {time.perf_counter() - started:.2f} s, "
            f"{len(page) / 2**20:.1f} MiB"
        )


if __name__ == "__main__":
    main()
