"""Losses, norms, skipped updates and tokens. Each case returns the metrics that it should have left."""

import gc
import pickle
import weakref
from collections import UserDict
from math import nan

import cases
from kit import DataLoader, dist, join, torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import train_exporter


def leaf(value, **options):
    return torch.tensor(value, requires_grad=True, **options)


def parts(**options):
    weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    return weight, torch.optim.SGD([weight], lr=0.0, **options)


def case(run):
    return lambda rank: run


def of_loss(make, expected):
    def run():
        leaf(-1.0).backward()
        make()
        return {"loss": expected}

    return case(run)


def left_out(make):
    return of_loss(make, -1.0)


def distributed(placement):
    return DTensor.from_local(leaf(2.5), init_device_mesh("cpu", (2,)), [placement])


class Tagged(torch.Tensor):
    pass


def under_fake_mode():
    with torch._subclasses.FakeTensorMode():
        (torch.ones((), requires_grad=True) * 2).backward()


def on_default_device():
    with torch.device("cpu"):
        leaf(2.5).backward()


case_double = of_loss(lambda: leaf(0.1, dtype=torch.float64).backward(), 0.1)
case_half = of_loss(lambda: leaf(2.5, dtype=torch.float16).backward(), 2.5)
case_bfloat = of_loss(lambda: leaf(2.5, dtype=torch.bfloat16).backward(), 2.5)
case_element = of_loss(lambda: leaf([1.0, 2.5])[1:].backward(), 2.5)
case_nan = of_loss(lambda: leaf(nan).backward(), nan)
case_subclass = of_loss(lambda: leaf(2.5).as_subclass(Tagged).backward(), 2.5)
case_default_device = of_loss(on_default_device, 2.5)
case_replicated = of_loss(lambda: distributed(Replicate()).backward(), 2.5)
case_partial = of_loss(lambda: distributed(Partial()).backward(), None)
case_penalty = left_out(lambda: torch.autograd.grad((x := leaf(2.0)) * x, x))
case_vector = left_out(lambda: leaf([1.0, 2.0]).backward(torch.ones(2)))
case_stage_of_one_number = left_out(lambda: leaf([[2.0]]).backward(torch.ones(1, 1)))
case_complex = left_out(lambda: leaf(1j).backward(torch.tensor(1j)))
case_sparse = left_out(lambda: leaf([2.0]).to_sparse().backward(torch.ones(1).to_sparse()))
case_meta = left_out(lambda: leaf(2.0, device="meta").backward())
case_fake = left_out(under_fake_mode)
case_functorch = left_out(lambda: torch.vmap(lambda row: get_total_norm([row], foreach=False))(torch.ones(3, 2)))


@case
def case_norm_of_weights_is_not_the_gradients():  # before any case calls `clip_grad_norm_`
    weight, _ = parts()
    weight.sum().backward()
    get_total_norm((each.grad for each in [weight]), 1.0)
    get_total_norm([weight]), get_total_norm(torch.nn.Linear(2, 2).parameters()), get_total_norm(p for p in [weight])
    return {"grad_norm": 2.0}


@case
def case_no_graph_is_kept():
    weight, optimizer = parts()
    scaler, loss = torch.amp.GradScaler("cpu"), weight.sum()
    scaled = scaler.scale(loss)
    scaled.backward()
    gc.disable()
    watched = [weakref.ref(each) for each in (loss, scaled, clip_grad_norm_(weight, 1.0))]
    del loss, scaled
    assert [each() for each in watched] == [None] * 3
    gc.enable()
    scaler.step(optimizer)
    return {"loss": 7.0}


def scaled(make_scaler, divisor=1, **options):
    def run():
        (weight, optimizer), scaler = parts(**options), make_scaler()
        for factor in (1.0, nan, nan, 2.0):
            optimizer.zero_grad()
            loss = scaler.scale((weight * weight).sum() * factor)
            (loss if divisor == 1 else loss / divisor).backward()
            scaler.unscale_(optimizer)
            norm = clip_grad_norm_(weight, 1.0)
            scaler.step(optimizer)
            scaler.update()
        return {"loss": 50 / divisor, "grad_norm": norm.item(), "skipped": 2}

    return case(run)


case_scaler = scaled(lambda: torch.amp.GradScaler("cpu"))
case_divided_after_scaling = scaled(lambda: torch.amp.GradScaler("cpu"), divisor=4)
case_fused = scaled(lambda: torch.amp.GradScaler("cpu"), fused=True)
case_sharded_scaler = scaled(lambda: ShardedGradScaler("cpu"))
case_scale_of_zero = of_loss(lambda: torch.amp.GradScaler("cpu", init_scale=0.0).scale(leaf(2.5)).backward(), 2.5)
case_disabled_scaler = of_loss(lambda: torch.amp.GradScaler("cpu", enabled=False).scale(leaf(2.5)).backward(), 2.5)


@case
def case_norm_that_is_passed_in():
    weight, _ = parts()
    weight.sum().backward()
    clip_grads_with_norm_(weight, 1.0, total_norm=get_total_norm([weight.grad], 1.0) * 3)
    get_total_norm([weight.detach()])
    return {"grad_norm": 6.0}


@case
def case_functions_can_be_pickled():
    functions = [clip_grad_norm_, clip_grads_with_norm_, get_total_norm]
    assert pickle.loads(pickle.dumps(functions)) == functions
    return {}


@case
def case_unscaled_loss_after_two_scaled_updates():
    (first, one), (second, other), scaler = parts(), parts(), torch.amp.GradScaler("cpu")
    scaler.scale(first.sum() + second.sum()).backward()
    scaler.step(one), scaler.step(other), scaler.update()
    leaf(2.0).backward()
    return {"loss": 2.0}


@case
def case_loop_that_drops_a_bad_batch():
    weight, optimizer = parts()
    for factor in (1.0, nan, 1.0, nan, nan, 1.0):
        optimizer.zero_grad()
        (weight.sum() * factor).backward()
        if clip_grad_norm_(weight, 1.0).isfinite():
            optimizer.step()
    return {"skipped": 3}


def tokens_in(batch, expected):
    def run():
        list(DataLoader(range(6), batch_size=2, collate_fn=lambda rows: batch))
        list(train_exporter.watch([batch]))
        return {"tokens": 4 * expected}

    return case(run)


IDS = torch.zeros(2, 7, dtype=torch.long)
case_tokens = tokens_in({"input_ids": IDS, "labels": IDS}, 14)
case_tokenizer_output = tokens_in(UserDict(input_ids=IDS.numpy()), 14)
case_inputs_and_labels = tokens_in(({"input_ids": IDS}, IDS), 14)
case_no_tokens = tokens_in({"pixels": IDS, "input_ids": "text"}, 0)


def train(compile=lambda function: function, whole=lambda function: function):
    torch.manual_seed(0)
    model, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    forward = compile(lambda batch: scaler.scale(model(batch).square().mean()) / 2)
    clip = whole(lambda: clip_grad_norm_(list(model.parameters()), 1.0))

    @compile
    def update():
        scaler.unscale_(optimizer)
        clip_grad_norm_(list(model.parameters()), 1.0)
        scaler.step(optimizer)
        scaler.update()

    for _ in range(3):
        optimizer.zero_grad()
        loss = forward(torch.randn(2, 4))
        loss.backward()
        clip()
        update()
    return [each.flatten().tolist() for each in model.parameters()], loss.item() / scaler.get_scale()


def compiled_training():
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target).partition(" at 0x")[0] for node in graph.graph.nodes if "call" in node.op])
        return graph

    torch.compiler.reset()
    compilers = (torch.compile(backend=backend, fullgraph=whole) for whole in (False, True))
    trained = train(*compilers)
    torch.compile(torch.nn.utils.get_total_norm, backend=backend, fullgraph=True)([torch.ones(2)])
    return trained, graphs


def observed_training():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    with Functions(), Ops():
        return train(), seen


@case
def case_scaled_in_compiled_code():
    (_, loss), _ = compiled_training()
    return {"loss": loss}


@case
def case_given_loss():  # the last, since it replaces the automatic one for good
    train_exporter.step(loss=leaf(1.5), tokens=5)
    train_exporter.step(loss=leaf([1.0, 2.0]))
    leaf(9.0).backward()
    return {"loss": 1.5}


if __name__ == "__main__":
    rank = join()
    cases.run(globals(), rank)
    if rank == 0:
        train_exporter.stop()
        plain = [observed_training(), compiled_training()]
        train_exporter.start()
        cases.report("with_and_without", [plain, [observed_training(), compiled_training()]])
    dist.destroy_process_group()
