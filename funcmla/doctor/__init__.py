"""`python -m funcmla.doctor`: a report on whether, and how fast, funcmla runs on this machine."""
