"""The client. Import its classes from `tokenloom`."""
