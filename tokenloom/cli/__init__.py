"""The `tokenloom` command. Services are imported only by the command that runs them."""
