"""Running a torch dataset in seeded workers."""
