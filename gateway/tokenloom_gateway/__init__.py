"""The gateway: validates requests, hands them to model workers and streams the answers."""
