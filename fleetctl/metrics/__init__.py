"""The fleet as Prometheus sees it: the metrics, their values after a pass, and the server for scrapes."""
