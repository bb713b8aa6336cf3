"""The system metrics collector that `system_metrics_cmd` names. It never imports torch."""
