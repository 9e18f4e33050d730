"""Our exposition, the shipped rules and the shipped routing, in real Prometheus and Alertmanager."""

import json
from http.server import BaseHTTPRequestHandler

from tests.support import samples
from tests.support.monitoring import alertmanager, fetch, monitoring, serving, webhook
from tests.support.rules import ALERT_RULES
from tests.support.waiting import wait_for
from train_exporter.outputs.metrics.exposition import render


def test_a_stall_is_one_page_and_one_resolution(tmp_path):
    served = [samples.healthy()]

    class Metrics(BaseHTTPRequestHandler):
        def do_GET(self):
            body, content_type = render(*served[-1], accept=self.headers["Accept"])
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

    with serving(Metrics) as target, monitoring(tmp_path, [target], speedup=15) as stack:
        wait_for(lambda: stack.value("count(train_steps_total)") == 8 and stack.query("train_job:whole:info"))
        served.append(samples.stalled())
        [page] = wait_for(stack.pages)
        served.append(samples.healthy())
        wait_for(lambda: stack.pages("resolved"))

        assert page.description.startswith("rank 1 on gpu-7: dataloader in read_sample (data.py:41). Job llama-ft")
        assert f"--prometheus {stack.url} " in page.description
        assert page.labels == {"alertname": "TrainingStalled", "severity": "critical", "train_job": "llama-ft"}
        assert [each.status for each in stack.received] == ["firing", "resolved"]
        assert stack.rule_errors() == {}


def test_a_page_inhibits_the_lesser_alerts_of_its_own_job_only(tmp_path):
    of_jobs = [name for name in ALERT_RULES if name != "TrainingAlertsLate"]
    firing = {
        ("team", "stalled"): of_jobs,
        ("team", "broken"): [name for name in of_jobs if name != "TrainingStalled"],
        ("team", "diverged"): ["TrainingDiverged", "TrainingStepRateZero", "TrainingSlow", "TrainingNearLimit"],
        ("team", "hot"): ["TrainingGpuThrottled", "TrainingSlow"],
        ("other-team", "stalled"): ["TrainingSlow"],
    }
    alerts = [
        {"labels": ALERT_RULES[name]["labels"] | {"alertname": name, "namespace": namespace, "train_job": job}}
        for (namespace, job), names in firing.items()
        for name in names
    ]
    expected = {
        ("training-pager", "team", "stalled", "TrainingStalled"),
        ("training-pager", "team", "broken", "TrainingGpuFault"),
        ("training-pager", "team", "broken", "TrainingDiverged"),
        ("training-pager", "team", "diverged", "TrainingDiverged"),
        ("training-warnings", "team", "diverged", "TrainingNearLimit"),
        ("training-warnings", "team", "hot", "TrainingGpuThrottled"),
        ("training-warnings", "other-team", "stalled", "TrainingSlow"),
    }

    def identity(labels):
        return labels["namespace"], labels["train_job"], labels["alertname"]

    with webhook() as (url, received), alertmanager(tmp_path, url, speedup=15) as address:
        api = f"http://{address}/api/v2/alerts"

        def not_inhibited():
            return {identity(alert["labels"]) for alert in json.loads(fetch(f"{api}?inhibited=false"))}

        # In life the stall comes minutes before the GPU fault that caused it.
        fetch(api, [alert for alert in alerts if alert["labels"]["alertname"] == "TrainingStalled"])
        wait_for(lambda: received)
        fetch(api, alerts)
        wait_for(lambda: not_inhibited() == {each[1:] for each in expected}, what=not_inhibited)
        wait_for(lambda: len(received) >= len(expected))
        assert sorted((each.receiver, *identity(each.labels)) for each in received) == sorted(expected)
