"""The source of ../dashboards/*.json. `python -m grafana.source` writes them."""
