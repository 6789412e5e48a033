import math

import pytest

from podguard.model.offer import Terms
from podguard.providers.slurm import options
from podguard_entrypoint.errors import UsageError


@pytest.mark.parametrize(
    ("given", "word"),
    [
        ("--partition=gpu", "--partition=gpu"),
        ("--partition gpu", "--partition=gpu"),
        ("-p gpu", "--partition=gpu"),
        ("-A lab", "-Alab"),
        ("-t30", "--time=30"),
        ("--exclusive", "--exclusive"),
        ("--comment=a b\n$(c)", "--comment=a b\n$(c)"),
    ],
)
def test_an_option_is_one_word(given, word):
    assert options.of_the_user([given]) == [word]


@pytest.mark.parametrize("given", ["gpu", "", "-N2", "--job-name x", "--wrap=id", "--a b\0"])
def test_what_is_no_option_or_is_podguards_own_is_refused(given):
    with pytest.raises(UsageError, match="--sbatch"):
        options.of_the_user([given])


def last(option, *given, excluded=()):
    words = options.for_a_pod(Terms(gpu_count=2, sbatch=given), "gpu:a40", excluded)
    return next((word for word in reversed(words) if word.startswith(option)), None)


def test_other_resources_of_the_users_join_the_gpus():
    assert last("--gres", "--gres=scratch:10") == "--gres=scratch:10,gpu:a40:2"


def test_the_user_may_ask_for_the_gpus_in_the_clusters_own_way():
    assert last("--gres", "--gpus-per-node=2") is None


def test_the_users_excluded_nodes_stay_excluded():
    assert last("--exclude", "-x n[1-2]", excluded=["n7"]) == "--exclude=n[1-2],n7"


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [("30:00", 30), ("4:00:00", 240), ("2-01:00:00", 2940), ("infinite", math.inf)],
)
def test_a_partitions_limit_is_read(limit, minutes):
    assert options.minutes_in(limit) == minutes


@pytest.mark.parametrize("tasks", ["--ntasks=4", "-n4"])
def test_the_users_number_of_tasks_overrules_ours(tasks):
    assert last("--ntasks", tasks) == "--ntasks=4"
