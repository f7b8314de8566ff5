"""Rewrites HAMi's and KAI Scheduler's GPU requests as nearfit's. It does no I/O."""
