"""A limit counts whether it is on the process's own cgroup or on any ancestor, in v1 and v2."""

import pytest

from baton_engine.loading import devices
from baton_kernels import cgroups

V2 = "0::/slurm/job:7/step\n"
V1 = "5:cpuset:/other\n4:memory:/slurm/job:7/step\n2:cpu,cpuacct:/slurm/job:7/step\n0::/\n"


def written(folder, membership, files):
    for name, text in (files | {"membership": membership}).items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(str(text))
    return folder, folder / "membership"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, None),
        (V2, {"slurm/job:7/step/memory.max": "max\n", "slurm/other/memory.max": 1}, None),
        (V2, {"slurm/job:7/step/memory.max": 5, "memory.max": 9}, 5),
        (V2, {"slurm/job:7/step/memory.max": 9, "slurm/job:7/memory.max": 5, "slurm/memory.max": "max"}, 5),
        (V1, {"memory/slurm/job:7/step/memory.limit_in_bytes": 5, "memory/memory.limit_in_bytes": 2**63}, 5),
        (V1, {"memory/slurm/memory.limit_in_bytes": 5, "memory/other/memory.limit_in_bytes": 1}, 5),
        (V1, {"memory/memory.limit_in_bytes": 5}, 5),  # a container sees its own group as the root
    ],
)
def test_the_tightest_memory_limit_counts(tmp_path, membership, files, expected):
    assert cgroups.memory_limit(*written(tmp_path, membership, files)) == expected


def test_the_tightest_cpu_quota_of_cgroup_v1_counts(tmp_path):
    quotas = {"": -1, "slurm": 400, "slurm/job:7": 150, "slurm/job:7/step": -1, "other": 100}
    files = {f"cpu/{group}/cpu.cfs_quota_us": quota for group, quota in quotas.items()}
    files |= {f"cpu/{group}/cpu.cfs_period_us": 100 for group in quotas}
    assert cgroups.cpu_quota(*written(tmp_path, V1, files)) == 1.5


def test_the_hosts_memory_is_no_more_than_the_limit(tmp_path, monkeypatch):
    places, read = written(tmp_path, V2, {"slurm/memory.max": 2**20}), cgroups.memory_limit
    monkeypatch.setattr(cgroups, "memory_limit", lambda: read(*places))
    assert devices.host_bytes() == 2**20
