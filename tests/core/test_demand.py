import pytest

from nearfit.model.request import ContainerRequest, InvalidRequest, PlacementOptions
from tests.support.node import COUNT, HOST, MEMORY, PERCENT, WHOLE
from tests.support.values import ask, request


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({MEMORY: 19, PERCENT: 25, HOST: 32}, ask(19, 25, host=32)),
        ({MEMORY: 60, PERCENT: 150}, ask(30, 75, gpus=2)),
        ({MEMORY: 60, PERCENT: 60, COUNT: 3}, ask(20, 20, gpus=3)),
        ({MEMORY: 0, PERCENT: 0, COUNT: 0, HOST: 2, WHOLE: 1}, ask(host=2)),
    ],
)
def test_totals_become_amounts_for_each_gpu(limits, expected):
    assert ContainerRequest.from_limits("main", limits) == expected


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({MEMORY: 16 << 30}, "counts GiB, but 17179869184 looks like bytes. Write 16, with no unit"),
        ({HOST: 32 * 10**9}, "Write 32, with no unit"),
        ({MEMORY: -1}, "Write a whole number from 0"),
        ({PERCENT: 25, WHOLE: 1}, "both a slice and nvidia.com/gpu"),
        ({PERCENT: 51, COUNT: 2}, "gpu-percent: 51 does not divide among 2 GPUs"),
        ({COUNT: 2}, "gpu-count needs nearfit.io/gpu-memory-gib beside it"),
        ({MEMORY: 19, COUNT: 2}, "19 does not divide among 2 GPUs. Ask for a multiple of 2, such as 20"),
        ({MEMORY: 20, PERCENT: 150, COUNT: 1}, "150 needs 2 GPUs, but nearfit.io/gpu-count is 1"),
        ({MEMORY: 20, WHOLE: 1}, "both a slice and nvidia.com/gpu"),
    ],
)
def test_a_malformed_request_is_refused_with_the_fix(limits, message):
    with pytest.raises(InvalidRequest, match=f"container 'main': .*{message}"):
        ContainerRequest.from_limits("main", limits)


def test_a_pod_has_a_limit_on_containers():
    with pytest.raises(InvalidRequest, match="the limit is 64"):
        request(*(ask(1, name=str(i)) for i in range(65)))


def test_annotations_allow_case_spaces_and_keys_of_newer_releases():
    options = PlacementOptions.from_annotations(
        {
            "nearfit.io/numa-policy": " Preferred\n",
            "nearfit.io/gpu-uuid": "GPU-AA, gpu-bb ,! GPU-bb,",
            "nearfit.io/preemptible": "false",
            "other.io/numa-policy": "?",
        }
    )
    assert options.numa_policy == "preferred"
    assert [options.allows(uuid) for uuid in ("GPU-aa", "GPU-bb", "GPU-cc")] == [True, False, False]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("gpu-policy", "binpack", "is 'binpack'. Write pack or spread"),
        ("gpu-policy", "\x1b[2J", r"is '\\x1b\[2J'"),
        ("gpu-uuid", "0,1", "'0', which is not a GPU's UUID"),
        ("gpu-uuid", "GPU-a GPU-b", "with commas between them"),
        ("gpu-uuid", "GPU-a," * 2000, "over 8192 characters"),
        ("numa-polcy", "preferred", "Did you mean nearfit.io/numa-policy"),
        ("gpu-uuids", "GPU-a", "Did you mean nearfit.io/gpu-uuid"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_wrong_annotation_is_refused_with_the_fix(key, value, message):
    with pytest.raises(InvalidRequest, match=message):
        PlacementOptions.from_annotations({f"nearfit.io/{key}": value})
