"""Protocol, batch layout and scheduling: everything that is the same on every transport."""
