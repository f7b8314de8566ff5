"""Queues and gangs, as a machine that takes events and gives effects."""
