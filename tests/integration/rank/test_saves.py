"""Which calls count as a finished checkpoint."""

from tests.support.waiting import free_port

PROGRAM = """
    import contextlib, io, json, pickle, urllib.request
    import safetensors.torch
    import torch.distributed.checkpoint as dcp
    step, state, seen = trainer(), {"weight": torch.ones(4)}, {}

    def saved_steps():
        with urllib.request.urlopen(sys.argv[1]) as reply:
            ranks = json.load(reply)["snapshot"].get("ranks", ())
        return [each["step"] for each in ranks[0].get("checkpoints", ())] if ranks else None

    def to_open_file():
        with open("open.pt", "wb") as file:
            torch.save(state, file)

    def failing():
        with contextlib.suppress(Exception):
            torch.save(lambda: 0, "broken.pt")

    class Slow(dcp.FileSystemWriter):
        def finish(self, *args, **kwargs):
            wait_until_told("finish")
            return super().finish(*args, **kwargs)

    step()
    wait_until_told("watched")
    for name, call in {
        "to memory": lambda: (torch.save(state, io.BytesIO()), pickle.dumps(state)),
        "second file fails": lambda: (torch.save(state, "a.pt"), failing()),
        "two files": lambda: (torch.save(state, "a.pt"), torch.save(state, Path("b.pt"))),
        "loading": lambda: torch.load("a.pt"),
        "open file": to_open_file,
        "safetensors": lambda: safetensors.torch.save_file(state, "c.safetensors"),
        "distributed": lambda: dcp.save(state, checkpoint_id="sharded"),
    }.items():
        step()
        call()
        seen[name] = saved_steps()
    step()
    future = dcp.async_save(state, storage_writer=Slow("background"))
    step()
    seen["begun"] = saved_steps()
    torch.save(state, "meanwhile.pt")
    seen["meanwhile"] = saved_steps()
    (FOLDER / "told-finish").touch()
    future.result()
    while saved_steps() == seen["meanwhile"]:
        time.sleep(0.05)
    report("seen", seen | {"ended": saved_steps()})
    wait_until_told("end")
"""


def test_only_a_finished_save_to_storage_counts_and_at_the_step_where_it_began(launch):
    port = free_port()
    job = launch(PROGRAM, ranks=0, port=port, args=[f"http://127.0.0.1:{port}/snapshot"])
    assert job.steps_reach(1, ranks=1).value("train_checkpoint_age_seconds") is None
    job.tell("watched")
    assert job.report("seen") == {
        "to memory": [],
        "second file fails": [],
        "two files": [4],
        "loading": [4],
        "open file": [4, 6],
        "safetensors": [4, 6, 7],
        "distributed": [4, 6, 7, 8],
        "begun": [4, 6, 7, 8],
        "meanwhile": [6, 7, 8, 10],
        "ended": [7, 8, 9, 10],
    }
    assert 0 < job.metrics().value("train_checkpoint_age_seconds") < 60
