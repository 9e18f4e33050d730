"""Every public name of every release still works, and its incident files still open. A release may only add."""

import argparse
import html
import inspect
import json
import re
from importlib import import_module, metadata
from pathlib import Path
from typing import get_args

import pytest
import yaml
from opentelemetry.sdk import environment_variables as read_by_the_sdk
from prometheus_client.parser import text_string_to_metric_families

import train_exporter
from tests.support import evidence, generated, released, rules, samples
from tests.support.released import each_release
from tests.support.waiting import free_port, wait_for
from train_exporter.cli.main import COMMANDS, main
from train_exporter.cli.run import job_environment
from train_exporter.cluster.targets import parse_targets
from train_exporter.diagnosis.status import STATUSES
from train_exporter.model.causes import Cause, Kind
from train_exporter.model.incident import Outcome
from train_exporter.model.vocabulary import OPS, PHASES
from train_exporter.otlp_settings import read_config
from train_exporter.outputs.codec import encode
from train_exporter.outputs.discovery import DiscoveryEntry
from train_exporter.outputs.incidents.file import dump
from train_exporter.outputs.incidents.notify import Notifier
from train_exporter.outputs.incidents.reading import load
from train_exporter.outputs.metrics.catalog import METRICS
from train_exporter.settings import DEFAULT_PORT
from train_exporter.settings import load as load_settings

ROOT = Path(__file__).parents[2]
IN_THE_CHARTS_TESTS = {"chart_values", "pod_labels_and_annotations"}  # they need helm
CHANGED_DEFAULTS = {"device_timing": "auto"}
each_incident = pytest.mark.parametrize("path", released.INCIDENT_FILES, ids=lambda p: f"{p.parent.name}-{p.stem}")


def fields(value, path=""):
    """The paths in a JSON value, in the form `ranks[].where.line`."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    inner = {f"{path}.{key}".lstrip("."): item for key, item in value.items()} if isinstance(value, dict) else {}
    return set(inner).union(*(fields(item, name) for name, item in inner.items()))


def lost(old, new, path=""):
    """The places where `old` has a value that `new` lacks."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for key in old for place in lost(old[key], new.get(key), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [place for pair in zip(old, new, strict=True) for place in lost(*pair, f"{path}[]")]
    return [] if old == new else [path]


def parser_of(command):
    parser = argparse.ArgumentParser()
    import_module(f"train_exporter.cli.{command}").add_arguments(parser)
    return parser


def test_every_kind_of_name_has_a_test_and_every_release_has_incident_files():
    assert set().union(*released.SURFACES.values()) == released.CHECKED | IN_THE_CHARTS_TESTS
    assert {path.parent.name for path in released.INCIDENT_FILES} == set(released.SURFACES)


@each_incident
def test_an_incident_file_opens_whole(path):
    written, incident = json.loads(path.read_text()), load(path)
    assert lost({name: written[name] for name in ("verdict", "snapshot")}, encode(incident)) == []
    assert lost(written, json.loads(dump(incident)) | {"format": written["format"]}) == []


@each_incident
def test_an_incident_file_is_shown_as_text_and_as_a_page(path, tmp_path, capsys):
    written = json.loads(path.read_text())
    assert main(["report", str(path)]) == main(["report", str(path), "--html", str(tmp_path / "page.html")]) == 0
    verdict, where = written["verdict"], written["ranks"][0]["where"]
    for shown in (capsys.readouterr().out, html.unescape((tmp_path / "page.html").read_text())):
        expected = [verdict["headline"], *verdict["details"], verdict["advice"], f"/{where['file']}:{where['line']}"]
        assert [text for text in expected if text not in shown] == []


@each_incident
def test_a_node_that_runs_an_earlier_release_is_diagnosed_alike(path, capsys):
    with evidence.stub_server(path.read_bytes()) as node:  # `/snapshot` has the same `format` and `snapshot`
        assert main(["diagnose", node.address, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["culprits"] == json.loads(path.read_text())["culprits"]


@each_release("incident_file")
def test_incident_files_keep_their_fields_and_values(incident_file):
    written = json.loads(dump(evidence.incident()))
    assert written["format"] == incident_file["format"]
    assert set(incident_file["fields"]) <= fields(written)
    for name, choices in {"kind": Kind, "cause": Cause, "outcome": Outcome}.items():
        assert set(incident_file[name]) <= set(get_args(choices))


@each_release("python")
def test_functions_keep_their_parameters(python):
    for name, promised in python.items():
        value = getattr(train_exporter, name)
        if not callable(value):
            assert type(value).__name__ == promised
            continue
        old = list(inspect.signature(eval(f"lambda {promised[1:-1]}: None")).parameters.values())
        new = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
        assert new[: len(old)] == old
        assert all(added.default is not added.empty for added in new[len(old) :])


@each_release("scripts", "extras")
def test_the_package_keeps_its_scripts_and_extras(scripts, extras):
    package = metadata.distribution("train-exporter")
    assert {package.entry_points[name].load() for name in scripts} == {main}
    assert set(extras) <= set(package.metadata.get_all("Provides-Extra"))


@each_release("commands")
def test_commands_keep_their_arguments(commands):
    assert set(commands) <= set(COMMANDS)
    for command, arguments in commands.items():
        actions = {name: each for each in parser_of(command)._actions for name in each.option_strings or [each.dest]}
        for name, promised in arguments.items():
            assert actions[name].nargs == promised["nargs"], (command, name)
            assert set(promised["choices"]) <= set(actions[name].choices or promised["choices"]), (command, name)
            assert promised["choices"] or not actions[name].choices, (command, name)
        assert [name for name, action in actions.items() if action.required and name not in arguments] == []


def accepted_values(accepts):
    if re.fullmatch(r"\w+( or \w+)+", accepts):
        return accepts.split(" or ")
    examples = {
        "a path": ["/data/x"],
        "seconds": ["7", "90s", "15m", "1h30m"],
        "up to 200": ["x" * 200],
        "HOST:PORT": ["a:1", ":65535", "1", "a"],
        "an http": ["http://a", "https://a/b"],
    }
    return next(values for start, values in examples.items() if accepts.startswith(start))


@each_release("settings", "variables")
def test_settings_keep_their_spellings_values_and_defaults(settings, variables):
    defaults = load_settings({}, {})[0]
    for name, promised in settings.items():
        default = CHANGED_DEFAULTS.get(name, promised["default"])
        assert getattr(defaults, name) == (str(Path.cwd() / default) if name == "incident_dir" else default)
        for value in accepted_values(promised["accepts"]):
            by_keyword, problems = load_settings({}, {name: value})
            assert problems == []
            assert load_settings({promised["variable"]: value}, {})[0] == by_keyword
            assert getattr(parser_of("run").parse_args([promised["flag"], value]), name) == value
    set_by_run = job_environment({}, {name: accepted_values(each["accepts"])[0] for name, each in settings.items()})
    assert set(variables) <= set(set_by_run)


@each_release("otel_variables_in_docs")
def test_the_otel_variables_are_still_read(otel_variables_in_docs):
    base = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318", "OTEL_TRACES_SAMPLER": "traceidratio"}
    not_ours = {name for name in otel_variables_in_docs if read_config(base | {name: "true"}) == read_config(base)}
    assert not_ours == {"OTEL_EXPORTER_OTLP_HEADERS", "OTEL_RESOURCE_ATTRIBUTES", "OTEL_SERVICE_NAME"}
    assert not_ours <= set(dir(read_by_the_sdk))


@each_release("metrics")
def test_a_scrape_keeps_its_metrics(metrics):
    with evidence.serving(generated.everything()) as node:
        scrape = evidence.get(node.port, "/metrics").body.decode()
    parsed = text_string_to_metric_families(scrape)
    families = {family.name + "_total" * (family.type == "counter"): family for family in parsed}
    declared, kept = {metric.name: metric for metric in METRICS}, ["no", "reduced", "yes"]
    for name, promised in metrics.items():
        labels = {label for sample in families[name].samples for label in sample.labels} - {"le"}
        assert (families[name].type, sorted(labels)) == (promised["type"], promised["labels"]), name
        assert kept.index(declared[name].compact) >= kept.index(promised["compact"]), name


@each_release("label_values")
def test_labels_keep_their_values(label_values):
    known = {"op": OPS, "phase": PHASES, "status": STATUSES}
    assert [value for label, values in label_values.items() for value in values if value not in known[label]] == []


@each_release("routes", "default_port")
def test_the_endpoint_keeps_its_routes_and_port(routes, default_port):
    with evidence.serving(samples.healthy()) as node:
        assert {evidence.get(node.port, route).status for route in routes} == {200}
    assert default_port == DEFAULT_PORT == parse_targets(["a"])[0].port


@each_release("diagnose_json")
def test_diagnose_keeps_its_fields_and_exit_statuses(diagnose_json, capsys):
    def ask(address):
        status, found = main(["diagnose", address, "--json"]), json.loads(capsys.readouterr().out)
        statuses[found["status"]] = status
        return fields(found)

    statuses = {}
    with evidence.serving(evidence.stalled()) as stalled, evidence.serving(samples.healthy()) as healthy:
        assert set(diagnose_json["fields"]) <= ask(stalled.address) | ask(healthy.address)
    assert set(diagnose_json["fields_with_no_job"]) <= ask(f"127.0.0.1:{free_port()}")
    assert statuses == diagnose_json["exit_status"]


@each_release("notify")
def test_notifications_keep_their_fields(notify):
    paths = {"alertmanager": "/api/v2/alerts", "slack": "/services/T1/B1/x", "webhook": "/"}
    for receiver, promised in notify.items():
        with evidence.stub_server() as hook:
            notifier = Notifier(f"http://{hook.address}{paths[receiver]}", evidence.logging_health())
            notifier.update(evidence.incident())
            assert notifier.flush(60)
        assert set(promised) <= fields(hook.accepted[0]), receiver


@each_release("discovery_labels")
def test_discovery_keeps_its_labels(discovery_labels, tmp_path):
    DiscoveryEntry(tmp_path, evidence.logging_health()).publish("a", "127.0.0.1", 1, tls=True)
    (entry,) = wait_for(lambda: list(tmp_path.glob("*.json")))
    assert set(discovery_labels) <= set(json.loads(entry.read_text())[0]["labels"])


@each_release("alerts", "recording_rules", "alert_thresholds")
def test_the_rules_keep_their_names(alerts, recording_rules, alert_thresholds):
    for name, promised in alerts.items():
        assert promised["labels"].items() <= rules.ALERT_RULES[name]["labels"].items(), name
        assert set(promised["annotations"]) <= set(rules.ALERT_RULES[name]["annotations"]), name
    assert set(recording_rules) <= {rule.get("record") for rule in rules.RULES}
    marked = {name for rule in rules.RULES for name in re.findall(r"[\d.]+ # (\w+)$", rule["expr"], re.MULTILINE)}
    assert set(alert_thresholds) <= marked


@each_release("alertmanager_receivers")
def test_alertmanager_keeps_its_receivers(alertmanager_receivers):
    receivers = yaml.safe_load((ROOT / "alerts/alertmanager.yml").read_text())["receivers"]
    assert set(alertmanager_receivers) <= {receiver["name"] for receiver in receivers}


@each_release("dashboard_uids")
def test_dashboards_keep_their_addresses(dashboard_uids):
    assert set(dashboard_uids) <= {json.loads(path.read_text())["uid"] for path in ROOT.glob("grafana/dashboards/*")}
