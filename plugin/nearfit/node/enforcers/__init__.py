"""What holds a container to its allocation. Each kind of limit implements `Enforcer`."""
