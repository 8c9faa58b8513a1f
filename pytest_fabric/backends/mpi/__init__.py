"""Launches jobs with Open MPI."""
