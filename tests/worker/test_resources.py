import pytest

from trunkline_worker.resources import available_memory, count_threads


def host(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(("quota", "threads"), [(50_000, 1), (200_000, 2), (250_000, 2), (None, 64), (9_900_000, 64)])
@pytest.mark.parametrize("version", [1, 2])
def test_threads_follow_the_cpu_quota(tmp_path, version, quota, threads):
    files = {
        1: {
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": f"{quota or -1}\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        },
        2: {"sys/fs/cgroup/cpu.max": f"{quota or 'max'} 100000\n"},
    }
    assert count_threads(host(tmp_path, files[version]), num_cpus=64) == threads


def test_a_limit_on_a_parent_cgroup_counts(tmp_path):
    files = {
        "proc/self/cgroup": "0::/slice/service\n",
        "sys/fs/cgroup/slice/cpu.max": "300000 100000",
        "sys/fs/cgroup/slice/service/cpu.max": "max 100000",
    }
    assert count_threads(host(tmp_path, files), num_cpus=64) == 3


@pytest.mark.parametrize(
    "files",
    [
        {"sys/fs/cgroup/memory.max": "5000\n", "sys/fs/cgroup/memory.stat": "anon 1000\nfile 3000\n"},
        {"sys/fs/cgroup/memory/memory.limit_in_bytes": "5000", "sys/fs/cgroup/memory/memory.stat": "total_rss 1000"},
    ],
)
def test_memory_follows_the_cgroup_limit(tmp_path, files):
    assert available_memory(host(tmp_path, files)) == 4000
