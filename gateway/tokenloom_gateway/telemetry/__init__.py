"""What a gateway tells of itself: metrics, spans, a log line per request, and its status."""
