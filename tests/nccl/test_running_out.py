"""torch's real allocator, under a limit that the script sets. On the stand-in its memory is never touched."""

import pytest

from tests.support.limits import share_left

pytestmark = pytest.mark.nccl

START = """
    from gpu_kit import standin_count
    from limits_kit import *
    torch.cuda.set_per_process_memory_fraction(2048 * MIB / torch.cuda.get_device_properties(0).total_memory)
    model, kept = torch.nn.Linear(8, 1).cuda(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def take(mebibytes):
        return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")

    def step():
        # In one piece they would leave a gap that the leak splits, and the job would die of fragmentation.
        activations = [take(16) for _ in range(pieces)]
        model(torch.ones(4, 8, device="cuda")).sum().backward()
        del activations
        optimizer.step()
        time.sleep(0.05)
"""
# The activations take half of the memory, so the low point gets only half-way to the limit. The allocator's peak
# is from start-up, and does not show that.
LEAK = f"""{START}
    pieces = 64
    take(2000)
    torch.cuda.empty_cache()
    for _ in paced(step, per_second=2):
        kept.append(take(16))
"""
# It survives a request that is too large, and fills a cache.
HEALTHY = f"""{START}
    pieces = 16
    step()
    try:
        take(4096)
    except torch.cuda.OutOfMemoryError:
        pass
    for number in paced(step, per_second=2):
        if number < 26:
            kept.append(take(16))
        if number == 27:
            before, peak = standin_count("synchronising"), torch.cuda.max_memory_allocated()
        if number >= 44 and told("end"):
            break
    report("unchanged", [standin_count("synchronising") == before, torch.cuda.max_memory_allocated() >= peak])
"""
FRAGMENTS = f"""{START}
    pieces = 0
    step()
    take(1536)
    kept.append(take(64))
    take(1536)
"""


def text_of(incident):
    return "\n".join([incident["verdict"]["headline"], *incident["verdict"]["details"]])


def test_a_leak_on_the_gpu_is_announced_with_a_third_of_the_time_left_and_a_plateau_is_not(launch):
    leaks, healthy = (launch(source, ranks=0, env={"STANDIN_SPIN": "0"}) for source in (LEAK, HEALTHY))

    metrics = healthy.metrics_when(lambda m: (m.value("train_device_memory_bytes", kind="allocated") or 0) >= 416 << 20)
    allocated, reserved = (metrics.value("train_device_memory_bytes", kind=kind) for kind in ("allocated", "reserved"))
    assert allocated < 500 << 20
    assert reserved >= allocated + (256 << 20)
    healthy.tell("end")

    death = leaks.incident(lambda incident: incident["kind"] == "dead")
    warning = leaks.incidents()[0]
    assert (warning["kind"], warning["cause"], warning["culprits"]) == ("near_limit", "memory", [0]), leaks.log
    raised_at = death["detected_at"] - death["snapshot"]["ranks"][0]["failure"]["age_seconds"]
    share = share_left(warning, leaks.report("began"), raised_at)
    print(f"{share:.0%} of the time was left\n{text_of(warning)}\n{text_of(death)}")
    assert share >= 1 / 3
    assert text_of(warning).startswith("Out of GPU memory in about")
    assert "It was a leak" in text_of(death)

    assert (healthy.wait(), healthy.incidents()) == (0, [])
    assert healthy.report("unchanged") == [True, True]


def test_a_request_that_fits_only_in_the_sum_of_the_gaps_is_put_down_to_fragmentation(launch):
    text = text_of(launch(FRAGMENTS, ranks=0).incident())
    assert "It asked for 1.5 GiB on its GPU" in text
    assert "It was fragmentation" in text
