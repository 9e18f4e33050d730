"""The Compose file and Grafana's provisioning agree with each other and with alerts/."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support.dashboards import FOLDER
from tests.support.kubernetes import ROOT, run


@pytest.fixture(scope="module")
def services():
    config = run("docker-compose", "-f", ROOT / "examples/compose/compose.yaml", "config", "--format=json")
    return json.loads(config.stdout)["services"]


def flags(service):
    return dict(word.split("=", 1) for word in service["command"])


def outside(service, path):
    """The file of the repository that a container sees at `path`."""
    [mount] = [each for each in service["volumes"] if Path(path).is_relative_to(each["target"])]
    assert mount["read_only"]
    return Path(mount["source"]) / Path(path).relative_to(mount["target"])


def read(service, path):
    return yaml.safe_load(outside(service, path).read_text())


def test_each_server_finds_its_files_and_the_others(services):
    prometheus, alertmanager, grafana = (services[name] for name in ("prometheus", "alertmanager", "grafana"))
    config = read(prometheus, flags(prometheus)["--config.file"])
    [alerting] = config["alerting"]["alertmanagers"]
    assert alerting["static_configs"] == [{"targets": [flags(alertmanager)["--web.listen-address"]]}]
    assert outside(alertmanager, flags(alertmanager)["--config.file"]).samefile(ROOT / "alerts/alertmanager.yml")

    [source] = read(grafana, "/etc/grafana/provisioning/datasources/train-exporter.yml")["datasources"]
    assert source["url"] == "http://" + flags(prometheus)["--web.listen-address"]
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]
    [provider] = read(grafana, "/etc/grafana/provisioning/dashboards/train-exporter.yml")["providers"]
    assert outside(grafana, provider["options"]["path"]).samefile(FOLDER)
    assert outside(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]).is_file()


def test_the_servers_reach_a_job_on_loopback_and_listen_nowhere_else(services):
    assert {service["network_mode"] for service in services.values()} == {"host"}
    listening = [flags(services[name])["--web.listen-address"] for name in ("prometheus", "alertmanager")]
    listening.append(services["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"])
    assert {address.partition(":")[0] for address in listening} == {"127.0.0.1"}
    assert flags(services["alertmanager"])["--cluster.listen-address"] == ""
