import json
from pathlib import Path


def test_removing_any_barrier_breaks_the_kernels(simulated_gpu):
    done = simulated_gpu.run("-m", "tests.backends.gpu.cuda.barrier_mutants", cwd=Path(__file__).parents[4])
    assert done.returncode == 0, done.stderr
    passed = json.loads(done.stdout)
    assert len(passed) > 1
    assert [mutant for mutant in passed if passed[mutant]] == ["unchanged"]
