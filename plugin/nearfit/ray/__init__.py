"""The Ray exporter: it reports the resources that each RayJob, RayCluster and RayService uses."""
