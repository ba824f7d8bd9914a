"""One folder for each planner: its call, file formats, tables, views and executor."""
