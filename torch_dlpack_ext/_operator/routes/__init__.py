"""Reading an operator from the dispatcher, and attaching a route to it."""
