"""Input sockets that convert third-party wire formats to chip messages."""
