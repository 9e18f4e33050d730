# Prometheus, Alertmanager and Grafana for the jobs on this Linux machine:
#
#   docker compose -f examples/compose/compose.yaml up -d     # then open http://localhost:3000
#
# They share the host's network, because a job on one node serves only on loopback, and they listen only on loopback.
# List other nodes in alerts/prometheus.yml, and set your pager in alerts/alertmanager.yml.
name: train-exporter

services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    restart: unless-stopped
    command:
      - --config.file=/etc/train-exporter/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
      - --web.external-url=http://localhost:9090
    volumes:
      - ../../alerts:/etc/train-exporter:ro
      - prometheus:/prometheus

  alertmanager:
    image: prom/alertmanager:v0.28.1
    network_mode: host
    restart: unless-stopped
    command:
      - --config.file=/etc/train-exporter/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address= # no peers, so no gossip port
    volumes:
      - ../../alerts:/etc/train-exporter:ro
      - alertmanager:/alertmanager

  grafana:
    image: grafana/grafana:12.2.0
    network_mode: host
    restart: unless-stopped
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true" # viewing needs no login
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/train-exporter/fleet.json
    volumes:
      - ../../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../../grafana/dashboards:/etc/grafana/train-exporter:ro
      - grafana:/var/lib/grafana

volumes:
  prometheus:
  alertmanager:
  grafana:
