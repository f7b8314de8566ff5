"""The queue and gangs, as a state machine that takes changes and returns effects. It does no I/O."""
