"""What is done with runs: playing policies, reporting on seeds, and sweeping."""
