"""What every long-running component needs: tasks, conditions, HTTP, logging and metrics."""
