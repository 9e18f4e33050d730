"""A rank that waits for a peer must never look busy, or blocked on something else."""

import time

from tests.support.waiting import wait_for
from train_exporter.sources.process.processes import ProcessReader
from train_exporter.sources.stacks.dumps import dump

RANKS = """
    import warnings; warnings.simplefilter("ignore")
    import torch, torch.distributed as dist
    rank = int(os.fork() == 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    groups = [dist.new_group() for _ in range(3)]
    if rank == 1:
        time.sleep(600)
    def work():
        dist.all_reduce(torch.ones(1), group=groups[0], async_op=True).wait()
    def future():
        dist.all_reduce(torch.ones(1), group=groups[1], async_op=True).get_future().wait()
    def receive():
        dist.recv(torch.ones(1), 1, group=groups[2])
    for wait in (work, future, receive):
        threading.Thread(target=wait, name=wait.__name__).start()
    loss = model(torch.ones(2)).sum()
    ready()
    loss.backward()
"""


def test_waits_in_gloo_are_futexes_and_no_work(program):
    pid = program(RANKS).pid
    expected = dict.fromkeys(("MainThread", "work", "future", "receive"), "futex")
    wait_for(lambda: {thread.name: thread.blocked_on for thread in dump(pid)[0]} == expected, 30, lambda: dump(pid))
    reader = ProcessReader(window_seconds=1)
    reader.read(pid)
    time.sleep(1)  # the stretch that is judged
    assert not reader.read(pid).working
