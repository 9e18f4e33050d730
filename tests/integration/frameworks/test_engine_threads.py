"""On a GPU the autograd engine runs a backward pass on threads of its own. Deep nesting makes it do so on the CPU."""

import pytest


@pytest.mark.slow
def test_a_collective_on_the_engines_thread_is_the_loops_own_when_the_engine_is_called_directly(launch):
    source = """
        def run_engine(output):
            engine = torch.autograd.Variable._execution_engine
            engine.run_backward((output,), (torch.ones(1),), False, False, (), True, True)
        class Nested(torch.autograd.Function):
            @staticmethod
            def forward(context, given, depth):
                context.depth = depth
                return given.clone()
            @staticmethod
            def backward(context, gradient):
                if context.depth:
                    with torch.enable_grad():
                        run_engine(Nested.apply(torch.ones(1, requires_grad=True), context.depth - 1))
                else:
                    report("thread", threading.get_native_id() != os.getpid())
                    dist.all_reduce(gradient)
                return gradient, None
        def train(rank):
            weight = torch.ones(1, requires_grad=True)
            optimizer = torch.optim.SGD([weight], lr=0.01)
            for number, _ in enumerate(DataLoader(Samples())):
                if number == 3 and rank == 1:
                    time.sleep(3600)
                run_engine(Nested.apply(weight, 70))
                optimizer.step()
        fork_ranks(train)
    """
    job = launch(source, ranks=0, stall_after=3)
    incident = job.incident()
    assert job.report("thread") is True
    assert (incident["cause"], incident["culprits"]) == ("user_code", [1]), job.log
    assert job.metrics().value("train_collective_waiting_seconds", rank=0, op="all_reduce"), job.log
