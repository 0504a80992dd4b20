import pytest

from tokenloom.runtime import resources


def tree(root, cgroup, files):
    for name, text in {"proc/self/cgroup": cgroup, **files}.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


def test_the_tightest_memory_limit_up_a_version_2_tree_counts(tmp_path):
    files = {
        "pod/box/memory.max": "max",
        "pod/box/memory.current": "100",
        "pod/memory.max": "1000",
        "pod/memory.current": "700",
        "pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
    }
    assert resources.available_memory(tree(tmp_path, "0::/pod/box\n", files)) == 500


def test_a_version_1_container_sees_its_limit_at_the_root(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": "1000",
        "memory/memory.usage_in_bytes": "400",
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
    }
    assert resources.available_memory(tree(tmp_path, "4:memory:/docker/abc\n", files)) == 700


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 12),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 12),
    ],
)
def test_threads_follow_the_processor_quota(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(resources.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda pid: range(12), raising=False)
    assert resources.available_cores(tree(tmp_path, cgroup, files)) == cores
