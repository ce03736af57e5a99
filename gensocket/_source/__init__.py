"""Running a source in this process: its order, its adapters and the stages around it."""
