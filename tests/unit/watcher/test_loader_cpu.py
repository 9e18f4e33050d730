from dataclasses import replace

from tests.support import samples
from tests.support.jobs import Metrics
from train_exporter.model.snapshot import Process
from train_exporter.outputs.metrics.exposition import render
from train_exporter.watcher.job.history import History


def test_the_loaders_cpu_time_only_grows_as_workers_go_and_loaders_take_turns():
    (snapshot, verdict), history, scraped = samples.healthy(1), History(), []
    readings = [{}, {1: 5, 2: 5}, {1: 6, 2: None}, {3: 1}, {1: 7, 2: None}, {}, {4: 2}]  # CPU seconds by pid
    for now, reading in enumerate(readings):
        rank = replace(snapshot.ranks[0], workers=tuple(Process(pid, cpu_seconds=cpu) for pid, cpu in reading.items()))
        history.add(now, rank, snapshot.nodes[0], 0, 0, limit=600)
        rank = replace(rank, loader_cpu_seconds=history.loader_cpu_seconds)
        text = render(replace(snapshot, ranks=(rank,)), verdict)[0].decode()
        scraped.append(Metrics(text).value("train_process_cpu_seconds_total", role="loader"))
    assert scraped == [None, 10, 11, 12, 13, 13, 15]
