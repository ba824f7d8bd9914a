"""Problems, clusters, plans and their evaluators. No solver and no file access."""
