"""custom_op: torch's own operator, with a direct route beside the registered one."""
