"""Settings, and how flags, variables and the config file become them."""
