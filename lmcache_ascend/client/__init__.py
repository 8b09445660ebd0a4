"""Finds, starts and calls a host store. Light to import: no torch and no LMCache."""
