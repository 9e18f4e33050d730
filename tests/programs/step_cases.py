"""Ways to take steps. Each returns the number of steps that its author would say it took."""

import copy
import pickle
from functools import partial

import cases
import torch.distributed.checkpoint as dcp
from kit import DDP, FOLDER, DataLoader, Samples, dist, join, time, torch, trainer
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

import train_exporter


def linear():
    return torch.nn.Linear(8, 1)


def loss_of(model):
    return model(torch.randn(4, 8)).square().mean()


def repeat(times, step):
    def run():
        for _ in range(times):
            step()
        return times

    return run


def update(model, *optimizers):
    loss_of(model).backward()
    for optimizer in optimizers:
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def case_plain(rank):
    return repeat(7, trainer())


def case_accumulation(rank):
    model = DDP(linear())
    optimizer = sgd(model)

    def step():
        with model.no_sync():
            for _ in range(3):
                loss_of(model).backward()
        update(model, optimizer)

    return repeat(5, step)


def case_sharded_optimizer(rank):
    model = DDP(linear())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    return repeat(6, lambda: update(model, optimizer))


def case_subclassed_optimizer(rank):
    class Clipping(torch.optim.SGD):
        def step(self):
            return super().step()

    model = linear()
    optimizer = Clipping(model.parameters(), lr=0.01)
    return repeat(6, lambda: update(model, optimizer))


def case_one_call_for_each_sub_group(rank):
    model = linear()
    optimizer = sgd(model)
    return repeat(4, lambda: update(model, optimizer, optimizer, optimizer))


def case_two_optimizers_one_backward(rank):
    model = linear()
    optimizers = [torch.optim.SGD([weight], lr=0.01) for weight in model.parameters()]
    return repeat(60, lambda: update(model, *optimizers))


def case_gan(rank):
    critic, generator = linear(), linear()
    critic_optimizer, generator_optimizer = sgd(critic), sgd(generator)
    return repeat(60, lambda: (update(critic, critic_optimizer), update(generator, generator_optimizer)))


def in_turns(*runs):
    """A new model and optimizer for each run. The function takes that many steps of each, and keeps them all alive."""
    models = [linear() for _ in runs]
    turns = [repeat(run, partial(update, model, sgd(model))) for run, model in zip(runs, models, strict=True)]
    return lambda: [turn() for turn in turns]


def sweep(*trials):
    """Each trial is the number of rounds, and the steps that each of its optimizers takes in a round."""

    def run():
        kept = []
        for rounds, *runs in trials:
            kept.append(one_round := in_turns(*runs))
            repeat(rounds, one_round)()
        return sum(rounds * first for rounds, first, *_ in trials)

    return run


def case_gan_five_to_one(rank):
    return sweep((20, 5, 1))


def case_gan_one_to_five(rank):
    return sweep((20, 1, 5))


def case_sweep_in_one_group(rank):
    return sweep((20, 1), (20, 1), (20, 1))


def case_sweep_with_a_pruned_trial(rank):
    return sweep((20, 1), (3, 1), (20, 1))


def case_sweep_of_gans(rank):
    return sweep((20, 1, 1), (20, 1, 1), (20, 5, 1), (20, 1, 5))


def case_second_stage_with_a_new_optimizer(rank):
    model, head = linear(), linear()
    first, same_weights, other_weights = sgd(model), torch.optim.Adam(model.parameters()), sgd(head)
    stages = [repeat(3, lambda: update(model, first)), repeat(4, lambda: update(model, same_weights))]
    stages.append(repeat(70, lambda: update(head, other_weights)))
    return lambda: sum(stage() for stage in stages)


def case_optimizer_in_backward(rank):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), linear())
    optimizers = {id(weight): torch.optim.SGD([weight.detach()], lr=0.01) for weight in model.parameters()}
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: optimizers[id(weight)].step())
    return repeat(5, lambda: loss_of(model).backward())


def case_lbfgs(rank):
    model = linear()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

    def closure():
        (loss := loss_of(model)).backward()
        return loss

    return repeat(3, lambda: optimizer.step(closure))


def case_skipped_steps(rank):
    model, scaler = linear(), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)

    def run():
        for step in range(9):
            optimizer.zero_grad()
            scaler.scale(loss_of(model) * (float("inf") if step % 3 == 0 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return 6

    return run


def case_resuming_a_distributed_checkpoint(rank):
    def run():
        model = DDP(linear())
        optimizer = torch.optim.Adam(model.parameters())
        next(iter(DataLoader(Samples(), batch_size=4)))  # a look at the data, as many scripts take
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=FOLDER / "checkpoint")
        dcp.load(state, checkpoint_id=FOLDER / "checkpoint")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return repeat(3, lambda: update(model, optimizer))()

    return run


def case_compiled_step(rank):
    model = linear()
    optimizer = torch.optim.Adam(model.parameters())
    return repeat(6, torch.compile(lambda: update(model, optimizer), backend="aot_eager"))


def case_copies_and_pickles(rank):
    model = linear()
    originals = model, sgd(model), DataLoader(Samples(8), batch_size=4), torch.save, dist.init_process_group
    model, optimizer, *_ = copy.deepcopy(pickle.loads(pickle.dumps(originals)))
    return repeat(2, lambda: update(model, optimizer))


def drain(batches):
    return lambda: sum(1 for _ in batches)


def case_samples_with_a_short_last_batch(rank):
    return drain(DataLoader(Samples(22), batch_size=4, num_workers=2))


def case_samples_collated_time_first(rank):
    return drain(DataLoader(Samples(22), batch_size=4, collate_fn=lambda samples: {"x": torch.stack(samples).T}))


def case_samples_not_evident(rank):
    return drain(DataLoader(Samples(22), batch_size=None))


def case_samples_in_lists_of_dicts(rank):
    sampler = iter([range(start, start + 4) for start in (0, 4, 8)])
    return drain(DataLoader([{"prompt": "hi"}] * 12, batch_sampler=sampler, collate_fn=lambda rows: rows))


def case_samples_in_ready_made_batches(rank):
    return drain(DataLoader([(torch.zeros(4, 8), torch.zeros(4))] * 3, batch_size=None, num_workers=1))


def case_watch(rank):
    def batches():
        for _ in range(6):
            time.sleep(0.02)
            yield {"tokens": torch.zeros(3, 5), "labels": torch.zeros(3)}

    return drain(train_exporter.watch(batches()))


def case_watch_around_a_loader(rank):
    watched = train_exporter.watch(DataLoader(Samples(22), batch_size=4))
    return lambda: [len(watched), watched.batch_size, drain(watched)(), drain(watched)()]


def case_phases(rank):
    class SlowFile:
        def write(self, data):
            time.sleep(0.02)
            return len(data)

        def flush(self):
            pass

    def timed(action):
        began = time.monotonic()
        action()
        return time.monotonic() - began

    @train_exporter.phase("evaluate")
    def evaluate():
        time.sleep(0.5)

    return lambda: {"evaluate": timed(evaluate), "checkpoint": timed(lambda: torch.save({"a": 1}, SlowFile()))}


def case_manual_steps(rank):
    step = trainer()
    train_exporter.step(samples=1)

    def run():
        for _ in range(4):
            step(), step()
            train_exporter.step(samples=10, tokens=torch.tensor(100))
        train_exporter.step(samples="many")
        return 5

    return run


if __name__ == "__main__":
    cases.run(globals(), join())
    dist.destroy_process_group()
