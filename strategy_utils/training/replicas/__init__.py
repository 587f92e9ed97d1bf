"""Runs a step on several replicas, so that they add up to one device."""
