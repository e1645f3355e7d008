"""A local GitHub for the demo and the tests: REST, webhooks and the runner's wire protocol."""
