"""The APIs through which pods ask for resources. Each is a package of its own."""
