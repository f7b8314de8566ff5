"""The node plugin: a resource manager, its front ends, its enforcers and its controllers."""
