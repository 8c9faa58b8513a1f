"""The controller's side of the agents: pool, client, bundle and staging."""
