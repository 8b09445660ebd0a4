"""Serving engines that the cache plugs into."""
