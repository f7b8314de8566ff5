"""`nearfit doctor` checks the node without changing it, and gives a fix for each problem."""
