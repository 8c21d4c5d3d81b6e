"""`chipnode alerts`: event delivery to MQTT, webhooks and standard output. See docs/how-to/send-alerts.md."""
