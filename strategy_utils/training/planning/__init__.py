"""Reading from a traced step how replicas can share it. Nothing here runs a step."""
