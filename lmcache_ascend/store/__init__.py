"""The host store: its protocol, client, launcher, service and tiers."""
